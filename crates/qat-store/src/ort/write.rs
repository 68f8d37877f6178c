use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use flatbuffers::{FlatBufferBuilder, ForwardsUOffset, TableFinishedWIPOffset, VOffsetT, Vector, WIPOffset};
use qat_graph::Tensor;

use super::{IDENTIFIER, OrtCheckpoint, VERSION, data_file};
use crate::{Property, Staging};

/// A FlatBuffer ends at 2 GiB.
const MOST_INLINE_BYTES: usize = 1900 << 20;
/// ONNX Runtime's own default. It does not read the rate back.
const INITIAL_RATE: f32 = 1e-3;

type Written = WIPOffset<TableFinishedWIPOffset>;
type List<'a> = WIPOffset<Vector<'a, ForwardsUOffset<TableFinishedWIPOffset>>>;

fn slot(index: VOffsetT) -> VOffsetT {
    4 + 2 * index
}

impl OrtCheckpoint {
    /// Parameters that would make it too large go to `<path>.data`.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.save_within(path, MOST_INLINE_BYTES)
    }

    pub(super) fn save_within(&self, path: &Path, most_inline: usize) -> Result<()> {
        let parameters = || self.trainable.iter().chain(&self.frozen).map(|(_, tensor)| tensor);
        let size = |tensor: &Tensor| tensor.bytes().len() + 16;
        let moments: usize = self.moments.values().flatten().map(size).sum();
        ensure!(
            moments <= most_inline,
            "the optimizer's state takes {} MiB, more than ONNX Runtime's format holds",
            moments >> 20
        );
        let (is_external, mut staging) =
            (moments + parameters().map(size).sum::<usize>() > most_inline, Staging::default());
        if is_external {
            staging.add(&data_file(path), |file| {
                Ok(parameters().try_for_each(|tensor| file.write_all(tensor.bytes()))?)
            })?;
        }
        staging.add(path, |file| Ok(file.write_all(&self.encode(is_external.then_some(0)))?))?;
        staging.commit()
    }

    /// With an offset, the parameters lie in another file from there on.
    pub(super) fn encode(&self, mut offset: Option<i64>) -> Vec<u8> {
        let b = &mut FlatBufferBuilder::new();
        let [trainable, frozen] = [&self.trainable, &self.frozen].map(|tensors| {
            let written: Vec<Written> =
                tensors.iter().map(|(name, values)| tensor(b, name, values, &mut offset)).collect();
            b.create_vector(&written)
        });
        let module = table(b, |b| {
            b.push_slot_always(slot(0), trainable);
            b.push_slot_always(slot(1), frozen);
            b.push_slot(slot(3), offset.is_some(), false);
        });
        let (groups, properties) = (self.groups(b), self.property_bag(b));
        let root = table(b, |b| {
            b.push_slot_always(slot(0), VERSION);
            b.push_slot_always(slot(1), module);
            b.push_slot_always(slot(2), groups);
            b.push_slot_always(slot(3), properties);
        });
        b.finish(root, Some(IDENTIFIER));
        b.finished_data().to_vec()
    }

    fn groups<'a>(&self, b: &mut FlatBufferBuilder<'a>) -> List<'a> {
        let mut states = Vec::new();
        for (name, moments) in &self.moments {
            let named =
                moments.iter().enumerate().map(|(at, moment)| tensor(b, &format!("momentum{at}"), moment, &mut None));
            let moments: Vec<Written> = named.collect();
            let moments = b.create_vector(&moments);
            states.push(named_table(b, name, |b| b.push_slot_always(slot(1), moments)));
        }
        let group = (!states.is_empty()).then(|| {
            let states = b.create_vector(&states);
            named_table(b, "group0", |b| {
                b.push_slot_always(slot(1), self.step as i64);
                b.push_slot_always(slot(2), INITIAL_RATE);
                b.push_slot_always(slot(3), states);
            })
        });
        b.create_vector(group.as_slice())
    }

    fn property_bag(&self, b: &mut FlatBufferBuilder) -> Written {
        let mut lists: [Vec<Written>; 3] = Default::default();
        for (name, property) in &self.properties {
            match property {
                Property::Int(value) => lists[0].push(named_table(b, name, |b| b.push_slot_always(slot(1), *value))),
                Property::Float(text) => {
                    lists[1]
                        .push(named_table(b, name, |b| b.push_slot_always(slot(1), text.parse().unwrap_or(f32::NAN))));
                }
                Property::Text(text) => {
                    let text = b.create_string(text);
                    lists[2].push(named_table(b, name, |b| b.push_slot_always(slot(1), text)));
                }
            }
        }
        let lists = lists.map(|list| b.create_vector(&list));
        table(b, |b| (0..).zip(lists).for_each(|(at, list)| b.push_slot_always(slot(at), list)))
    }
}

fn table<'a>(b: &mut FlatBufferBuilder<'a>, fill: impl FnOnce(&mut FlatBufferBuilder<'a>)) -> Written {
    let start = b.start_table();
    fill(b);
    b.end_table(start)
}

fn named_table<'a>(
    b: &mut FlatBufferBuilder<'a>,
    name: &str,
    fill: impl FnOnce(&mut FlatBufferBuilder<'a>),
) -> Written {
    let name = b.create_string(name);
    table(b, |b| {
        b.push_slot_always(slot(0), name);
        fill(b);
    })
}

fn tensor(b: &mut FlatBufferBuilder, name: &str, tensor: &Tensor, offset: &mut Option<i64>) -> Written {
    let (doc, sizes) = (b.create_string(""), b.create_vector_from_iter(tensor.shape().iter().map(|&size| size as i64)));
    let (bytes, start) = (offset.is_none().then(|| b.create_vector(tensor.bytes())), offset.unwrap_or(-1));
    *offset = offset.map(|offset| offset + tensor.bytes().len() as i64);
    named_table(b, name, |b| {
        b.push_slot_always(slot(1), doc);
        b.push_slot_always(slot(2), sizes);
        b.push_slot_always(slot(3), tensor.dtype().to_onnx());
        bytes.into_iter().for_each(|bytes| b.push_slot_always(slot(4), bytes));
        b.push_slot(slot(6), start, -1);
    })
}
