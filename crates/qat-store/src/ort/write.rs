//! Writes ONNX Runtime's checkpoints.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
use flatbuffers::{
    FlatBufferBuilder, ForwardsUOffset, Push, TableFinishedWIPOffset, Vector, WIPOffset,
};
use qat_base::ErrorKind;
use qat_graph::Tensor;

use super::table::vtable_offset;
use super::{IDENTIFIER, OrtCheckpoint, VERSION, data_file, slots};
use crate::atomic::Staging;
use crate::header::Property;

/// The most bytes of tensors in the checkpoint's own file. A FlatBuffer ends at 2 GiB.
const MAX_INLINE_BYTES: usize = 1900 << 20;
/// ONNX Runtime's default learning rate. It does not read the rate back.
const INITIAL_LEARNING_RATE: f32 = 1e-3;

/// A table that has been written.
type TableOffset = WIPOffset<TableFinishedWIPOffset>;
/// A list of tables that has been written.
type ListOffset<'a> = WIPOffset<Vector<'a, ForwardsUOffset<TableFinishedWIPOffset>>>;

/// Where the values of tensors lie.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placement {
    /// They lie in the FlatBuffer.
    Inline,
    /// They lie one after another in the data file, and the next starts at this offset.
    External(i64),
    /// A nominal checkpoint has neither values nor shapes.
    Nowhere,
}

impl OrtCheckpoint {
    /// Writes the checkpoint. Parameters that would make it too large go to `<path>.data`.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.staged(path)?.commit()
    }

    /// Does what [`save`](Self::save) does, short of putting the files in their places.
    pub fn staged(&self, path: &Path) -> Result<Staging> {
        self.staged_within(path, MAX_INLINE_BYTES)
    }

    /// Writes the checkpoint with at most `max_inline` bytes of tensors in its own file.
    pub(super) fn staged_within(&self, path: &Path, max_inline: usize) -> Result<Staging> {
        let parameters = || {
            self.trainable
                .iter()
                .chain(&self.frozen)
                .map(|(_, tensor)| tensor)
        };
        let size = |tensor: &Tensor| tensor.bytes().len() + 16;
        let moment_bytes: usize = self.moments.values().flatten().map(size).sum();
        if moment_bytes > max_inline {
            bail!(ErrorKind::InvalidModel.error(format!(
                "the optimizer's state takes {} MiB, more than ONNX Runtime's format holds",
                moment_bytes >> 20
            )));
        }
        let mut staging = Staging::default();
        let mut place = Placement::Inline;
        if self.is_nominal {
            place = Placement::Nowhere;
        } else if moment_bytes + parameters().map(size).sum::<usize>() > max_inline {
            place = Placement::External(0);
            staging.add(&data_file(path), |file| {
                for tensor in parameters() {
                    file.write_all(tensor.bytes())?;
                }
                Ok(())
            })?;
        }
        staging.add(path, |file| Ok(file.write_all(&self.encode(place))?))?;
        Ok(staging)
    }

    /// Returns the FlatBuffer.
    pub(super) fn encode(&self, mut place: Placement) -> Vec<u8> {
        let builder = &mut FlatBufferBuilder::new();
        let trainable = tensor_list(builder, &self.trainable, &mut place);
        let frozen = tensor_list(builder, &self.frozen, &mut place);
        let module = table(builder, |fields| {
            set(fields, slots::module::TRAINABLE, trainable);
            set(fields, slots::module::FROZEN, frozen);
            match place {
                Placement::Inline => {}
                Placement::External(_) => set(fields, slots::module::HAS_EXTERNAL_DATA, true),
                Placement::Nowhere => set(fields, slots::module::IS_NOMINAL, true),
            }
        });
        let groups = self.optimizer_groups(builder);
        let properties = self.property_bag(builder);
        let root = table(builder, |fields| {
            set(fields, slots::root::VERSION, VERSION);
            set(fields, slots::root::MODULE, module);
            set(fields, slots::root::GROUPS, groups);
            set(fields, slots::root::PROPERTIES, properties);
        });
        builder.finish(root, Some(IDENTIFIER));
        builder.finished_data().to_vec()
    }

    /// Writes one group with all moments, or none if there are no moments.
    fn optimizer_groups<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> ListOffset<'a> {
        let mut states = Vec::new();
        for (name, moments) in &self.moments {
            let mut tensors = Vec::new();
            for (number, moment) in moments.iter().enumerate() {
                tensors.push(tensor(
                    builder,
                    &format!("momentum{number}"),
                    moment,
                    Placement::Inline,
                ));
            }
            let tensors = builder.create_vector(&tensors);
            states.push(named_table(builder, name, |fields| {
                set(fields, slots::state::MOMENTS, tensors)
            }));
        }
        let mut groups = Vec::new();
        if !states.is_empty() {
            let states = builder.create_vector(&states);
            groups.push(named_table(builder, "group0", |fields| {
                set(fields, slots::group::STEP, self.step as i64);
                set(fields, slots::group::LEARNING_RATE, INITIAL_LEARNING_RATE);
                set(fields, slots::group::STATES, states);
            }));
        }
        builder.create_vector(&groups)
    }

    fn property_bag(&self, builder: &mut FlatBufferBuilder) -> TableOffset {
        let mut ints = Vec::new();
        let mut floats = Vec::new();
        let mut texts = Vec::new();
        for (name, value) in &self.properties {
            match value {
                Property::Int(number) => ints.push(property(builder, name, *number)),
                Property::Float(text) => {
                    floats.push(property(builder, name, text.parse().unwrap_or(f32::NAN)))
                }
                Property::Text(text) => {
                    let text = builder.create_string(text);
                    texts.push(property(builder, name, text));
                }
            }
        }
        let ints = builder.create_vector(&ints);
        let floats = builder.create_vector(&floats);
        let texts = builder.create_vector(&texts);
        table(builder, |fields| {
            set(fields, slots::bag::INTS, ints);
            set(fields, slots::bag::FLOATS, floats);
            set(fields, slots::bag::TEXTS, texts);
        })
    }
}

/// Sets a field of the table that is being written.
fn set(fields: &mut FlatBufferBuilder, slot: u16, value: impl Push) {
    fields.push_slot_always(vtable_offset(slot), value);
}

/// Writes a table with the fields that `fill` sets.
fn table<'a>(
    builder: &mut FlatBufferBuilder<'a>,
    fill: impl FnOnce(&mut FlatBufferBuilder<'a>),
) -> TableOffset {
    let start = builder.start_table();
    fill(builder);
    builder.end_table(start)
}

/// Writes a table with a name, and the fields that `fill` sets.
fn named_table<'a>(
    builder: &mut FlatBufferBuilder<'a>,
    name: &str,
    fill: impl FnOnce(&mut FlatBufferBuilder<'a>),
) -> TableOffset {
    let name = builder.create_string(name);
    table(builder, |fields| {
        set(fields, slots::NAME, name);
        fill(fields);
    })
}

fn property(builder: &mut FlatBufferBuilder, name: &str, value: impl Push) -> TableOffset {
    named_table(builder, name, |fields| {
        set(fields, slots::property::VALUE, value)
    })
}

/// Writes a list of tensors, and moves an external `place` past their values.
fn tensor_list<'a>(
    builder: &mut FlatBufferBuilder<'a>,
    tensors: &[(String, Tensor)],
    place: &mut Placement,
) -> ListOffset<'a> {
    let mut written = Vec::new();
    for (name, values) in tensors {
        written.push(tensor(builder, name, values, *place));
        if let Placement::External(offset) = place {
            *offset += values.bytes().len() as i64;
        }
    }
    builder.create_vector(&written)
}

fn tensor(
    builder: &mut FlatBufferBuilder,
    name: &str,
    tensor: &Tensor,
    place: Placement,
) -> TableOffset {
    let doc = builder.create_string("");
    let shape = if place == Placement::Nowhere {
        &[]
    } else {
        tensor.shape()
    };
    let shape = builder.create_vector_from_iter(shape.iter().map(|&size| size as i64));
    let is_external = matches!(place, Placement::External(_));
    let bytes = (!is_external).then(|| builder.create_vector(tensor.bytes()));
    named_table(builder, name, |fields| {
        set(fields, slots::tensor::DOC, doc);
        set(fields, slots::tensor::SHAPE, shape);
        set(fields, slots::tensor::DTYPE, tensor.dtype().to_onnx());
        if let Some(bytes) = bytes {
            set(fields, slots::tensor::BYTES, bytes);
        }
        if let Placement::External(offset) = place {
            set(fields, slots::tensor::OFFSET, offset);
        }
    })
}
