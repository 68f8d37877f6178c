//! Finds where the integers of a DequantizeLinear come from.

use anyhow::Result;
use qat_graph::operators::quantize::linear_spec;
use qat_graph::operators::{moves_elements, reshape};
use qat_graph::{Facts, Links, Node, QuantSpec};

pub struct Trace<'a> {
    /// A QuantizeLinear's output, a constant, or any other integers.
    pub source: &'a str,
    /// The DQ's quantizer as it applies to `source`, with the range that any Clip on the way leaves.
    pub spec: QuantSpec,
    /// The nodes on the way that move elements, in running order. They do the same to floats.
    pub moves: Vec<&'a Node>,
}

impl<'a> Trace<'a> {
    pub fn of(dequantize: &'a Node, links: &Links<'a>, facts: &Facts) -> Result<Self> {
        let spec = linear_spec(&facts.site(dequantize))?;
        let mut trace = Self { source: &dequantize.inputs[0], spec, moves: Vec::new() };
        while let Some(node) = links.producer(trace.source).filter(|node| node.outputs.len() == 1) {
            if !trace.step_back(node, facts)? {
                break;
            }
            trace.source = &node.inputs[0];
        }
        trace.moves.reverse();
        Ok(trace)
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
            ("Transpose", Some(axis)) if spec.block_size == 0 => {
                spec.axis = Some(reshape::permutation(&site)?[axis]);
                self.moves.push(node);
            }
            (_, None) if moves_elements(node) => self.moves.push(node),
            _ => return Ok(false),
        }
        Ok(true)
    }
}
