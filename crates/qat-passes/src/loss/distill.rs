//! Writes the loss that makes an output imitate the float model's, in the way that suits what it
//! holds.
//!
//! Each sample's terms depend on that sample alone, so that splitting a batch changes nothing.

use anyhow::{Context, Result, ensure};
use qat_graph::Dim::Known;
use qat_graph::{DType, Dim, Tensor, show_dims};

use super::distances::{
    self, Pair, binary_kl_divergence, cosine_distance, damped, masked_mean, variance,
};
use super::head::Head;
use super::options::LossKind;
use super::writer::LossWriter;
use crate::float_model::Teacher;
use crate::graph_analysis::{OutputKind, OutputSpec, keeps_values};

/// Fewer places than this say too little about a channel's variance.
const MIN_PLACES: usize = 8;

impl<'a> LossWriter<'a> {
    /// Writes the mean distance of an output from the teacher's. Returns its head, and the name of
    /// that distance.
    pub(super) fn imitation(
        &self,
        teacher: &'a Teacher,
        output: &'a str,
        class_axis: Option<i64>,
    ) -> Result<(Head, String)> {
        let b = self.b;
        let float = self.counterpart(teacher, output)?;
        let profile = self.chosen_profile(output, float, class_axis)?;
        let distance = self.distance(output, float, &profile);
        // The mean over an empty output is NaN.
        let distance = b.only_where(
            &b.op("Greater", &[&b.op("Size", &[output]), &b.int(0)]),
            &distance,
        );

        let logits_of = match self.logits(output) {
            Some(logits) => Some(logits.operator.into()),
            None if self.analysis.profile(float).meaning == OutputKind::Chances => {
                Some("Sigmoid".into())
            }
            None => None,
        };
        let has_classes = matches!(
            profile.meaning,
            OutputKind::Classes | OutputKind::ClassesOrNumbers
        );
        let predicts_next_token = self.analysis.predicts_next_token(output);
        let last_size = self.analysis.facts[output]
            .shape
            .last()
            .and_then(|size| size.known());
        let head = Head {
            output: output.into(),
            class_axis: if has_classes { profile.axis } else { None },
            logits_of,
            float_output: Some(float.into()),
            class_count: last_size.filter(|_| predicts_next_token),
            predicts_next_token,
            profile: Some(profile),
            ..Head::default()
        };
        Ok((head, distance))
    }

    /// Returns what a loss of this kind reads for an output, and for the float model's value.
    pub(super) fn loss_inputs(&self, output: &'a str, float: &'a str, kind: LossKind) -> Pair {
        self.pair(output, float, |name| self.loss_input(name, kind))
    }

    /// Derives a pair from an output and the float model's value. Where a branch or a loop may give
    /// the two different sizes, as a decoder that stops by itself does, both are cut to the smaller.
    fn pair(&self, output: &'a str, float: &'a str, derive: impl Fn(&'a str) -> String) -> Pair {
        let b = self.b;
        let pair = Pair::of(output, float, derive);
        if !self.analysis.choices(&[output]).has_inner {
            return pair;
        }
        let ends = b.op("Min", &[&b.shape(&pair.student), &b.shape(&pair.teacher)]);
        let starts = b.ints(&vec![0; self.analysis.facts[output].rank()]);
        Pair::of(&pair.student, &pair.teacher, |x| {
            b.op("Slice", &[x, &starts, &ends])
        })
    }

    /// Writes the [terms](distances::terms) that compare an output with the float model's.
    pub(super) fn distillation_terms(
        &self,
        output: &str,
        kind: LossKind,
        pair: &Pair,
        class_axis: Option<usize>,
    ) -> String {
        let scores_tokens = kind == LossKind::CrossEntropy
            && class_axis == Some(2)
            && self.analysis.predicts_next_token(output);
        if scores_tokens {
            distances::token_divergence(self.b, pair)
        } else {
            distances::terms(self.b, kind, pair, class_axis)
        }
    }

    /// Returns what the graph shows an output to hold, with the user's corrections.
    fn chosen_profile(
        &self,
        output: &str,
        float: &'a str,
        class_axis: Option<i64>,
    ) -> Result<OutputSpec> {
        let fact = &self.analysis.facts[output];
        let mut profile = self.analysis.profile(float);
        let last_choice = self
            .options
            .distill
            .iter()
            .rfind(|(name, _)| name == output);
        let mut chosen_meaning = last_choice.and_then(|(_, meaning)| *meaning);
        if let Some(axis) = class_axis {
            let axis = fact
                .axis(axis)
                .with_context(|| format!("`class_axis` does not fit '{output}'"))?;
            profile.axis = Some(axis);
            if axis == 1 {
                // That axis cannot count tokens too.
                profile.mask = None;
            }
            if profile.meaning != OutputKind::Chances {
                chosen_meaning = chosen_meaning.or(Some(OutputKind::Classes));
            }
        }
        if let Some(meaning) = chosen_meaning {
            profile.meaning = meaning;
            profile.score_channels.clear();
        }

        let has_vectors = profile
            .axis
            .is_some_and(|axis| fact.shape[axis] != Known(1));
        ensure!(
            has_vectors || !matches!(profile.meaning, OutputKind::Classes | OutputKind::Embedding),
            "'{output}', of shape {}, has one number at each place, so a {} would always be 0; \
             use `distill={output}=binary-kl` or mse, or name another `class_axis`",
            show_dims(&fact.shape),
            profile.meaning
        );
        Ok(profile)
    }

    /// Writes the mean distance between two values that hold what the profile says.
    fn distance(&self, output: &'a str, float: &'a str, profile: &OutputSpec) -> String {
        let b = self.b;
        let rank = self.analysis.facts[output].rank();
        let divergence = || {
            let logits = self.loss_inputs(output, float, LossKind::CrossEntropy);
            let terms =
                self.distillation_terms(output, LossKind::CrossEntropy, &logits, profile.axis);
            self.mean(&terms, rank - 1, profile)
        };
        match profile.meaning {
            OutputKind::Classes => divergence(),
            OutputKind::Chances => {
                let logits = self.pair(output, float, |name| self.without_sigmoids(name));
                self.mean(&binary_kl_divergence(b, &logits), rank, profile)
            }
            OutputKind::Embedding => {
                let vectors = self.loss_inputs(output, float, LossKind::Mse);
                self.mean(
                    &cosine_distance(b, &vectors, profile.axis),
                    rank - 1,
                    profile,
                )
            }
            OutputKind::Numbers => self.normalized_squares(output, float, profile),
            OutputKind::ClassesOrNumbers => b.add(
                &divergence(),
                &self.normalized_squares(output, float, profile),
            ),
            OutputKind::Detections => self.detection_distance(output, float, profile),
        }
    }

    /// Writes 1 for each token of a value and 0 for its padding, shaped to broadcast at this rank.
    /// Returns `None` if the value has no mask.
    fn tokens(&self, value: &str, rank: usize, profile: &OutputSpec) -> Option<String> {
        let b = self.b;
        let mask = b.cast(profile.mask.as_ref()?, DType::Float32);
        let marks = b.cast(
            &b.op("Equal", &[&mask, &b.reduce("ReduceMax", &mask, &[1], true)]),
            DType::Float32,
        );
        // A decoder's mask also covers its cache.
        let end = b.dim(&mask, 1);
        let length = b.dim(value, 1);
        let own = b.op(
            "Slice",
            &[&marks, &b.sub(&end, &length), &end, &b.ints(&[1])],
        );
        Some(b.unsqueeze(&own, &(2..rank as i64).collect::<Vec<_>>()))
    }

    /// Writes the mean over each sample's terms that are no padding, and then over the samples.
    fn mean(&self, terms: &str, rank: usize, profile: &OutputSpec) -> String {
        let per_sample = match self.tokens(terms, rank, profile) {
            Some(tokens) => masked_mean(self.b, terms, Some(&tokens), &[1]),
            None => terms.into(),
        };
        self.b.reduce("ReduceMean", &per_sample, &[], false)
    }

    /// Writes the mean squared error, with each channel's in proportion to its variance.
    ///
    /// A dense layer's weights tell that variance, and a map shows it in each sample.
    fn normalized_squares(&self, output: &'a str, float: &'a str, profile: &OutputSpec) -> String {
        let b = self.b;
        let shape = &self.analysis.facts[float].shape;
        let rank = shape.len();
        let pair = self.loss_inputs(output, float, LossKind::Mse);
        let squares = pair.squared_errors(b);
        if let Some(spreads) = self.analysis.dense_spread(float, profile.axis) {
            let factors = b.constant(inverse_variances(&spreads, rank, profile.axis));
            return self.mean(&b.mul(&squares, &factors), rank, profile);
        }

        let place_axes = place_axes(rank, profile.axis);
        let place_count: Dim = place_axes
            .iter()
            .map(|&axis| shape[axis as usize])
            .product();
        if place_count.known().is_some_and(|count| count < MIN_PLACES) {
            return self.mean(&squares, rank, profile);
        }
        let tokens = self.tokens(&pair.student, rank, profile);
        let errors = masked_mean(b, &squares, tokens.as_deref(), &place_axes);
        let variances = variance(b, &pair.teacher, tokens.as_deref(), &place_axes);
        b.reduce(
            "ReduceMean",
            &damped(b, &b.div(&errors, &variances)),
            &[],
            false,
        )
    }

    /// Writes the distance of a detector's scores, plus that of its boxes. Boxes count where the
    /// float model finds something, as nobody reads the others.
    fn detection_distance(&self, output: &'a str, float: &'a str, profile: &OutputSpec) -> String {
        let b = self.b;
        let channel_axis = profile.axis.unwrap_or(1);
        let axis = channel_axis as i64;
        let width = self.analysis.fullest_facts()[float].shape[channel_axis]
            .known()
            .unwrap_or(0);
        let score_channels = b.indices(profile.score_channels.iter().copied());
        let box_channels =
            b.indices((0..width).filter(|channel| !profile.score_channels.contains(channel)));
        let logits = self.pair(output, float, |name| {
            b.gather(&self.without_sigmoids(name), &score_channels, axis)
        });
        let boxes = self.pair(output, float, |name| {
            b.gather(&self.loss_input(name, LossKind::Mse), &box_channels, axis)
        });

        let place_axes = place_axes(self.analysis.facts[float].rank(), Some(channel_axis));
        let sum_over_places = |x: &str| {
            if place_axes.is_empty() {
                x.into()
            } else {
                b.reduce("ReduceSum", x, &place_axes, true)
            }
        };
        let found = b.op(
            "Sigmoid",
            &[&b.reduce("ReduceMax", &logits.teacher, &[axis], true)],
        );
        let found_count = b.add(&sum_over_places(&found), &b.float(1.0));
        let divergence = b.reduce(
            "ReduceSum",
            &sum_over_places(&binary_kl_divergence(b, &logits)),
            &[axis],
            true,
        );
        let box_errors = b.div(
            &sum_over_places(&b.mul(&boxes.squared_errors(b), &found)),
            &found_count,
        );
        let box_ratios = b.div(&box_errors, &variance(b, &boxes.teacher, None, &place_axes));

        let score_terms = b.div(&divergence, &found_count);
        let box_terms = damped(b, &box_ratios);
        let mean = |terms: &str| b.reduce("ReduceMean", terms, &[], false);
        b.add(&mean(&score_terms), &mean(&box_terms))
    }

    /// Writes the same value with logits wherever it holds what a Sigmoid gave.
    fn without_sigmoids(&self, name: &'a str) -> String {
        let Some(node) = self.analysis.use_def.producer(name) else {
            return name.into();
        };
        if node.is("Sigmoid") {
            return node.inputs[0].clone();
        }
        let mut inputs = node.inputs.clone();
        if node.is("Concat") {
            inputs = node
                .inputs
                .iter()
                .map(|part| self.without_sigmoids(part))
                .collect();
        } else if keeps_values(node) || node.is("Split") {
            inputs[0] = self.without_sigmoids(&node.inputs[0]);
        }
        if inputs == node.inputs {
            // No Sigmoid can be reached from here.
            let recovered = self.recovered_logits(name);
            return match recovered.filter(|logits| logits.operator == "Sigmoid") {
                Some(logits) => logits.value,
                None => self.loss_input(name, LossKind::Mse),
            };
        }
        if node.is_any(&["qat.FakeQuant", "Cast"]) {
            // Rounding that suits probabilities would not suit their logits.
            return inputs.swap_remove(0);
        }
        let position = node
            .outputs
            .iter()
            .position(|output| output == name)
            .unwrap_or(0);
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        self.b
            .multi(&node.kind(), &inputs, &node.attributes, node.outputs.len())
            .swap_remove(position)
    }
}

/// Returns the axes that count neither samples nor channels, such as an image's rows and columns.
fn place_axes(rank: usize, channel_axis: Option<usize>) -> Vec<i64> {
    (1..rank)
        .filter(|&axis| Some(axis) != channel_axis)
        .map(|axis| axis as i64)
        .collect()
}

/// Returns one over the square of each channel's spread, shaped to broadcast at this rank. A
/// channel that hardly varies gets 1.
fn inverse_variances(spreads: &[f32], rank: usize, channel_axis: Option<usize>) -> Tensor {
    // The floor keeps every inverse square finite.
    let negligible = 1e-6
        * spreads
            .iter()
            .copied()
            .fold(f32::MIN_POSITIVE.sqrt() * 1e7, f32::max);
    let inverse = |spread: &f32| {
        if *spread > negligible {
            spread.powi(-2)
        } else {
            1.0
        }
    };
    let shape: Vec<usize> = (0..rank)
        .map(|axis| {
            if Some(axis) == channel_axis {
                spreads.len()
            } else {
                1
            }
        })
        .collect();
    Tensor::from_f32(&shape, spreads.iter().map(inverse).collect())
}
