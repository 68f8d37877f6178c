//! Finds where the integers of a DequantizeLinear come from.

use anyhow::Result;
use qat_graph::operators::quantize::linear_spec;
use qat_graph::operators::{Role, moves_elements, reshape, role};
use qat_graph::{Builder, Dim, Facts, Links, Node, QuantSpec, Site};

pub struct Trace<'a> {
    /// A QuantizeLinear's output, a constant, or any other integers.
    pub source: &'a str,
    /// The DQ's quantizer as it applies to `source`, with the range that any Clip on the way leaves.
    pub spec: QuantSpec,
    /// The nodes on the way that move elements, in running order, each with the position of the output that is taken.
    pub moves: Vec<(&'a Node, usize)>,
}

impl<'a> Trace<'a> {
    pub fn of(dequantize: &'a Node, links: &Links<'a>, facts: &Facts) -> Result<Self> {
        let spec = linear_spec(&facts.site(dequantize))?;
        let mut trace = Self { source: &dequantize.inputs[0], spec, moves: Vec::new() };
        while let Some(node) = links.producer(trace.source) {
            if !trace.step_back(node, facts)? {
                break;
            }
            trace.source = &node.inputs[0];
        }
        trace.moves.reverse();
        Ok(trace)
    }

    /// Does the moves to floats.
    pub fn redo_moves(&self, start: String, b: &Builder) -> String {
        self.moves.iter().fold(start, |x, &(node, output)| {
            let inputs: Vec<&str> = [&x].into_iter().chain(&node.inputs[1..]).map(String::as_str).collect();
            b.multi(&node.kind(), &inputs, &node.attributes, node.outputs.len()).remove(output)
        })
    }

    /// Takes in a node that quantization can be moved across, or returns false.
    fn step_back(&mut self, node: &'a Node, facts: &Facts) -> Result<bool> {
        let (site, spec) = (facts.site(node), &mut self.spec);
        match (node.kind().as_str(), spec.axis) {
            ("Identity", _) => {}
            ("Clip", _) if site.present().skip(1).all(|bound| bound.value.is_some()) => {
                let bound = |index, open| site.value(index).map_or(open, |value| value.to_f32()[0]);
                let (min, max) = (spec.min.max(bound(1, f32::MIN)), spec.max.min(bound(2, f32::MAX)));
                if min > max {
                    return Ok(false);
                }
                (spec.min, spec.max) = (min, max);
            }
            ("Cast", _) => {
                let [Ok(from), Ok(to)] = [site.input(0).dtype, spec.dtype].map(QuantSpec::per_tensor) else {
                    return Ok(false);
                };
                if !from.dtype.is_integer() || !to.dtype.is_integer() || from.min < to.min || from.max > to.max {
                    return Ok(false);
                }
                *spec =
                    QuantSpec { dtype: from.dtype, min: spec.min.max(from.min), max: spec.max.min(from.max), ..*spec };
            }
            (_, axis) if moves_elements(node) => {
                if let Some(axis) = axis {
                    let Some(before) = axis_before(&site, &facts[self.source].shape, axis, spec.block_size)? else {
                        return Ok(false);
                    };
                    spec.axis = Some(before);
                }
                self.moves.extend(node.outputs.iter().position(|name| name == self.source).map(|at| (node, at)));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// The axis of a move's input that becomes `axis` of its result, if the same scales fit there.
fn axis_before(site: &Site, result: &[Dim], axis: usize, block_size: usize) -> Result<Option<usize>> {
    let shape = &site.input(0).shape;
    Ok(if block_size > 0 {
        None
    } else if site.node.is("Transpose") {
        Some(reshape::permutation(site)?[axis])
    } else if site.node.is("Gather") {
        let (picked, added) = (site.axis(0)?, site.input(1).rank());
        if axis < picked { Some(axis) } else { (axis >= picked + added).then(|| axis + 1 - added) }
    } else if role(site.node) == Role::Reshape {
        let layout = |shape: &[Dim], axis: usize| shape[axis].zip(shape[axis + 1..].iter().copied().product::<Dim>());
        (0..shape.len()).find(|&before| layout(shape, before).is_some_and(|found| Some(found) == layout(result, axis)))
    } else {
        None
    })
}
