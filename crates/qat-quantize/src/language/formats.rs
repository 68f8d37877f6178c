//! Gives each matrix of a decoder the formats that the options allow it.

use anyhow::Result;
use qat_graph::DType;
use qat_passes::normalize::FloatTypes;

use super::decoder::Decoder;
use super::format::Format;
use crate::options::Granularity;
use crate::rules::Rules;

/// The smallest block that MatMulNBits takes.
const MIN_BLOCK_SIZE: usize = 16;
/// The types and block sizes that a budget chooses from, with the fewest bytes first. Fewer scales
/// save bytes at far less cost than narrower levels.
const BUDGET_FORMATS: [(DType, usize); 4] = [
    (DType::Int2, 32),
    (DType::Int4, 64),
    (DType::Int4, 32),
    (DType::Int8, 64),
];

impl Decoder<'_> {
    /// Gives each matrix its formats, from the smallest up. Returns whether the operators for packed
    /// weights can take the model.
    pub fn assign_formats(&mut self, rules: &Rules) -> Result<bool> {
        let source = self.source.graph;
        let weight_of = |id: &str| {
            let site = self.sites.get(id)?;
            Some(self.matrices[site.matrices[0]].name.as_str())
        };
        let nodes = source.nodes.iter();
        let nodes: Vec<_> = nodes
            .map(|node| (node, node.output(0).and_then(weight_of)))
            .collect();
        rules.check_all_match(&nodes)?;

        let float_types = FloatTypes::of(source);
        let mut all = Vec::new();
        for (position, matrix) in self.matrices.iter().enumerate() {
            let is_own = |id: &&str| self.sites.get(id).is_some_and(|s| s.matrices == [position]);
            let own: Vec<_> = nodes
                .iter()
                .filter(|(node, _)| node.output(0).as_ref().is_some_and(is_own))
                .collect();
            let Some((first, _)) = own.first() else {
                return Ok(false);
            };
            let float_type = float_types.get(&first.outputs[0]);
            let is_table = self.sites_of(position).any(|site| site.is_lookup());
            // A lookup would return the padding of a last block.
            let max_block_size = if is_table {
                1 << matrix.columns.trailing_zeros()
            } else {
                matrix.columns.next_power_of_two().max(MIN_BLOCK_SIZE)
            };
            let has_kernel = matches!(float_type, DType::Float32 | DType::Float16);
            if !has_kernel || max_block_size < MIN_BLOCK_SIZE {
                return Ok(false);
            }

            let named = own
                .iter()
                .find_map(|(node, weight)| rules.exception_for(node, *weight));
            let block_size = rules.types.block_size;
            let is_pinned = named.is_some() || rules.options.weights.is_some();
            let wanted = match named.unwrap_or(rules.types).weights {
                None => Vec::new(),
                // A table of positions is too small to be worth the error of fewer bits.
                Some(_) if is_table && matrix.rows != self.vocabulary && named.is_none() => {
                    vec![(DType::Int8, block_size)]
                }
                Some(_) if rules.options.has_budget() && !is_pinned => budget_formats(rules),
                Some(dtype) => vec![(dtype, block_size)],
            };
            // Where bytes are short, those of the scales are the cheapest to give up.
            let scale_type = match rules.options.max_size {
                Some(_) => DType::Float16,
                None => float_type,
            };
            let format = |(dtype, block_size): (DType, usize)| Format {
                dtype,
                block_size: block_size.min(max_block_size),
                scale_type,
            };
            let mut formats: Vec<Format> = wanted.into_iter().map(format).collect();
            formats.dedup();
            all.push((formats, is_pinned));
        }
        for (matrix, (formats, is_pinned)) in self.matrices.iter_mut().zip(all) {
            matrix.formats = formats;
            matrix.is_pinned = is_pinned;
        }
        Ok(true)
    }
}

/// Lists the types and block sizes that a budget may choose from. A block size that the user has
/// named holds for all.
fn budget_formats(rules: &Rules) -> Vec<(DType, usize)> {
    let mut formats = BUDGET_FORMATS.to_vec();
    if let Granularity::PerBlock(named) = rules.options.granularity {
        formats.iter_mut().for_each(|(_, size)| *size = named);
        // 2 bits in the smallest blocks have no fast kernel.
        formats.retain(|&(dtype, size)| dtype != DType::Int2 || size > MIN_BLOCK_SIZE);
    }
    formats
}
