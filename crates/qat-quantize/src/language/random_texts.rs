//! Makes up texts for a decoder that was given no data.
//!
//! Which directions of a layer's input are large depends far more on the model than on the text. So
//! even random tokens win most of what compensated rounding can.

use anyhow::Result;
use qat_base::{Silent, Stage};
use qat_calibration::probe::{Probe, Progress};
use qat_data::Dataset;
use qat_graph::operators::moves_elements;
use qat_graph::{Node, Tensor};
use qat_runtime::Device;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::decoder::Decoder;

/// About so many tokens are made up.
const TOKENS: usize = 1344;
/// The lengths of a text that are tried, unless the model fixes one. It may have few positions.
const LENGTHS: [usize; 2] = [64, 8];
/// Tokenizers number their tokens roughly by frequency. The chance of the id `n` is in proportion
/// to `1 / (n + RANK_OFFSET)`, as in Zipf's and Mandelbrot's law.
const RANK_OFFSET: f64 = 30.0;

impl Decoder<'_> {
    /// Returns texts of random tokens, if the model runs on those alone.
    pub fn random_texts(&self, device: &Device) -> Option<Dataset> {
        let mut lookups = self.sites.values().filter(|site| site.is_lookup());
        let lookup =
            lookups.find(|site| self.matrices[site.matrices[0]].rows == self.vocabulary)?;
        let keeps_ids = |node: &Node| moves_elements(node) || node.is("Cast");
        let (name, _) = self.use_def().trace_back(&lookup.node.inputs[1], keeps_ids);
        let &[_, fixed_length] = &self.working.facts[name].shape[..] else {
            return None;
        };
        let lengths = LENGTHS.map(|length| fixed_length.known().unwrap_or(length).max(1));
        let mut all = lengths
            .into_iter()
            .map(|length| self.texts_of(name, length));
        all.find(|texts| self.run_on_first(texts, device).is_ok())
    }

    /// Returns texts of this length for the input of this name, and for any mask.
    fn texts_of(&self, name: &str, length: usize) -> Dataset {
        let shape = [TOKENS.div_ceil(length), length];
        let count = shape[0] * length;
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let ratio = (self.vocabulary as f64 + RANK_OFFSET) / RANK_OFFSET;
        let draw = |_| {
            let id = RANK_OFFSET * (ratio.powf(random.random()) - 1.0);
            (id as i64).min(self.vocabulary as i64 - 1)
        };
        let ids = Tensor::from_i64(&shape, (0..count).map(draw).collect());
        let ones = Tensor::from_i64(&shape, vec![1; count]);
        let mut arrays = vec![(name.to_owned(), ids)];
        arrays.extend(self.mask.clone().map(|mask| (mask, ones)));
        Dataset::from_arrays(arrays)
    }

    fn run_on_first(&self, texts: &Dataset, device: &Device) -> Result<()> {
        let first = texts.subset(&[0]);
        let values = [self.logits.as_str()];
        let mut probe = Probe::with_facts(
            self.working.graph,
            self.working.facts,
            &values,
            &first,
            device,
        )?;
        let progress = Progress::new(&Silent, Stage::CheckingData, 1);
        probe.for_each(1, &progress, |_, _| Ok(()))
    }
}
