//! The terms that make a model imitate the float one. Each sample's depend on that sample alone, so that splitting a
//! batch changes nothing.

use anyhow::{Context, Result, ensure};
use qat_graph::{Builder, DType, Dim, Tensor, show_dims};

use super::{Head, LossKind, Writer};
use crate::anatomy::{Meaning, Profile, keeps_values};
use crate::float_model::Teacher;

/// It softens both models' class scores, so that the unlikely classes count too.
const TEMPERATURE: f32 = 2.0;
/// A channel that is flat in one sample has at least this variance, and this share of its mean's square.
const LEAST_VARIANCE: f32 = 1e-4;
/// Fewer places than this say too little about a channel's variance.
const LEAST_PLACES: usize = 8;

pub struct Distillation<'a> {
    pub teacher: &'a Teacher,
    /// Its share of each term of a label loss.
    pub weight: f32,
    /// Whether a label loss also holds the outputs that it does not read to the teacher's.
    pub holds_unread_outputs: bool,
}

fn could_be_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_none() || b.is_none() || a == b)
}

impl<'a> Writer<'a> {
    /// The float model's value for what a head reads.
    pub(super) fn counterpart(&self, teacher: &'a Teacher, output: &'a str) -> Result<&'a str> {
        let (links, facts) = (&self.anatomy.links, self.anatomy.facts);
        // Quantizers often leave a value's name with their input.
        let names = [output, links.trace_back(output, |node| node.is("qat.FakeQuant")).0];
        let position = links.graph.outputs.iter().take(self.own_outputs).position(|info| info.name == output);
        let found = (names.iter().find_map(|name| teacher.output(name)))
            .or_else(|| teacher.output_at(position?))
            .or_else(|| names.iter().find_map(|name| teacher.value(name)))
            .with_context(|| format!("the float model has no value that matches '{output}'"))?;
        let [ours, theirs] = [output, found].map(|name| &facts[name].shape);
        ensure!(
            could_be_equal(ours, theirs) && facts[found].dtype.is_float(),
            "'{output}' has the shape {}, but the float model gives {} {}; name the model that this one was made from",
            show_dims(ours),
            facts[found].dtype,
            show_dims(theirs)
        );
        Ok(found)
    }

    /// What the graph says, or else the user.
    fn chosen_profile(&self, output: &str, float: &'a str, class_axis: Option<i64>) -> Result<Profile> {
        let mut profile = self.anatomy.profile(float);
        let named =
            self.options.distill.iter().rev().find(|(name, _)| name == output).and_then(|(_, meaning)| *meaning);
        if let Some(axis) = class_axis {
            let fits = self.anatomy.facts[output].axis(axis);
            profile.axis = Some(fits.with_context(|| format!("--class-axis does not fit '{output}'"))?);
            profile.mask.take_if(|_| profile.axis == Some(1));
        }
        let implied = (class_axis.is_some() && profile.meaning != Meaning::Chances).then_some(Meaning::Classes);
        if let Some(meaning) = named.or(implied) {
            (profile.meaning, profile.score_channels) = (meaning, Vec::new());
        }
        let has_vectors = profile.axis.is_some_and(|axis| self.anatomy.facts[output].shape[axis] != Some(1));
        ensure!(
            has_vectors || !matches!(profile.meaning, Meaning::Classes | Meaning::Embedding),
            "'{output}', of shape {}, has one number at each place, so a {} would always be 0; \
             use --distill {output}=binary-kl or mse, or name another --class-axis",
            show_dims(&self.anatomy.facts[output].shape),
            profile.meaning
        );
        Ok(profile)
    }

    /// Without labels: the head, and its mean loss.
    pub(super) fn imitation(
        &self,
        teacher: &'a Teacher,
        output: &'a str,
        class_axis: Option<i64>,
    ) -> Result<(Head, String)> {
        let (b, float) = (self.b, self.counterpart(teacher, output)?);
        let profile = self.chosen_profile(output, float, class_axis)?;
        let (pair, rank) =
            (|kind| [output, float].map(|name| self.loss_input(name, kind)), self.anatomy.facts[output].rank());
        let divergence = || {
            let terms = terms(b, LossKind::CrossEntropy, pair(LossKind::CrossEntropy), profile.axis);
            self.mean(&terms, rank - 1, &profile)
        };
        let loss = match profile.meaning {
            Meaning::Classes => divergence(),
            Meaning::Chances => {
                let logits = [output, float].map(|name| self.without_sigmoids(name));
                self.mean(&terms(b, LossKind::BceWithLogits, logits, None), rank, &profile)
            }
            Meaning::Embedding => self.mean(&cosine_distance(b, pair(LossKind::Mse), &profile), rank - 1, &profile),
            Meaning::Numbers => self.normalized_squares(pair(LossKind::Mse), float, &profile),
            Meaning::ClassesOrNumbers => {
                b.add(&divergence(), &self.normalized_squares(pair(LossKind::Mse), float, &profile))
            }
            Meaning::Detections => self.detections([output, float], &profile),
        };
        // The mean over an empty output is NaN.
        let loss = b.only_where(&b.op("Greater", &[&b.op("Size", &[output]), &b.int(0)]), &loss);
        let are_chances = self.anatomy.profile(float).meaning == Meaning::Chances;
        let head = Head {
            output: output.into(),
            class_axis: profile
                .axis
                .filter(|_| matches!(profile.meaning, Meaning::Classes | Meaning::ClassesOrNumbers)),
            logits_of: self.logits(output).map(|(_, kind)| kind.into()).or(are_chances.then(|| "Sigmoid".into())),
            float_output: Some(float.into()),
            predicts_next_token: self.anatomy.predicts_next_token(output),
            profile: Some(profile),
            ..Head::default()
        };
        Ok((head, loss))
    }

    /// 1 for each token of a value and 0 for its padding, shaped to broadcast at this rank.
    fn tokens(&self, value: &str, rank: usize, profile: &Profile) -> Option<String> {
        let (b, mask) = (self.b, self.b.cast(profile.mask.as_ref()?, DType::Float32));
        let marks = b.cast(&b.op("Equal", &[&mask, &b.reduce("ReduceMax", &mask, &[1], true)]), DType::Float32);
        // A decoder's mask also covers its cache.
        let (end, length) = (b.dim(&mask, 1), b.dim(value, 1));
        let own = b.op("Slice", &[&marks, &b.sub(&end, &length), &end, &b.ints(&[1])]);
        Some(b.unsqueeze(&own, &(2..rank as i64).collect::<Vec<_>>()))
    }

    /// Over each sample's terms that are no padding, and then over the samples.
    fn mean(&self, terms: &str, rank: usize, profile: &Profile) -> String {
        let per_sample = match self.tokens(terms, rank, profile) {
            Some(tokens) => weighted_mean(self.b, terms, Some(&tokens), &[1]),
            None => terms.into(),
        };
        self.b.reduce("ReduceMean", &per_sample, &[], false)
    }

    /// A dense layer's weights tell its channels' sizes, and a map shows them in each sample.
    fn normalized_squares(&self, [y, float]: [String; 2], source: &'a str, profile: &Profile) -> String {
        let (b, shape) = (self.b, &self.anatomy.facts[source].shape);
        let places: Vec<i64> =
            (1..shape.len()).filter(|&axis| Some(axis) != profile.axis).map(|axis| axis as i64).collect();
        let squares = square(b, &b.sub(&y, &float));
        if let Some(spreads) = self.anatomy.dense_spread(source, profile.axis) {
            let least = 1e-6 * spreads.iter().copied().fold(f32::MIN_POSITIVE.sqrt() * 1e7, f32::max);
            let sizes: Vec<usize> =
                (0..shape.len()).map(|axis| if Some(axis) == profile.axis { spreads.len() } else { 1 }).collect();
            let inverse = |spread: &f32| if *spread > least { spread.powi(-2) } else { 1.0 };
            let factors = b.constant(Tensor::from_f32(&sizes, spreads.iter().map(inverse).collect()));
            return self.mean(&b.mul(&squares, &factors), shape.len(), profile);
        }
        if places.iter().map(|&axis| shape[axis as usize]).product::<Dim>().is_some_and(|count| count < LEAST_PLACES) {
            return self.mean(&squares, shape.len(), profile);
        }
        let tokens = self.tokens(&y, shape.len(), profile);
        let ratio = b.div(
            &weighted_mean(b, &squares, tokens.as_deref(), &places),
            &variance(b, &float, tokens.as_deref(), &places),
        );
        b.reduce("ReduceMean", &damped(b, &ratio), &[], false)
    }

    /// Boxes count where the float model finds something, as nobody reads the others.
    fn detections(&self, pair: [&'a str; 2], profile: &Profile) -> String {
        let (b, axis, fact) = (self.b, profile.axis.unwrap_or(1) as i64, &self.anatomy.facts[pair[1]]);
        let width = self.anatomy.probed().map_or(fact, |facts| &facts[pair[1]]).shape[axis as usize].unwrap_or(0);
        let others = (0..width).filter(|channel| !profile.score_channels.contains(channel));
        let (scores, others) = (b.indices(profile.score_channels.iter().copied()), b.indices(others));
        let logits = pair.map(|name| b.gather(&self.without_sigmoids(name), &scores, axis));
        let [y, float] = pair.map(|name| b.gather(&self.loss_input(name, LossKind::Mse), &others, axis));

        let places: Vec<i64> = (1..fact.rank() as i64).filter(|&own| own != axis).collect();
        let over_places = |x: &str| if places.is_empty() { x.into() } else { b.reduce("ReduceSum", x, &places, true) };
        let found = b.op("Sigmoid", &[&b.reduce("ReduceMax", &logits[1], &[axis], true)]);
        let count = b.add(&over_places(&found), &b.float(1.0));
        let divergence =
            b.reduce("ReduceSum", &over_places(&terms(b, LossKind::BceWithLogits, logits, None)), &[axis], true);
        let squares = b.div(&over_places(&b.mul(&square(b, &b.sub(&y, &float)), &found)), &count);
        let ratio = b.div(&squares, &variance(b, &float, None, &places));
        let parts = [b.div(&divergence, &count), damped(b, &ratio)];
        let [scores, boxes] = parts.map(|part| b.reduce("ReduceMean", &part, &[], false));
        b.add(&scores, &boxes)
    }

    /// The same value with logits wherever it holds what a Sigmoid gave.
    fn without_sigmoids(&self, name: &'a str) -> String {
        let (b, Some(node)) = (self.b, self.anatomy.links.producer(name)) else { return name.into() };
        let mut inputs = node.inputs.clone();
        match node.op_type.as_str() {
            "Sigmoid" => return inputs.swap_remove(0),
            "Concat" => inputs = node.inputs.iter().map(|part| self.without_sigmoids(part)).collect(),
            _ if keeps_values(node) || node.is("Split") => inputs[0] = self.without_sigmoids(&node.inputs[0]),
            _ => {}
        }
        if inputs == node.inputs {
            return self.loss_input(name, LossKind::Mse);
        } else if node.is_any(&["qat.FakeQuant", "Cast"]) {
            return inputs.swap_remove(0);
        }
        let position = node.outputs.iter().position(|output| output == name).unwrap_or(0);
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        b.multi(&node.kind(), &inputs, &node.attributes, node.outputs.len()).swap_remove(position)
    }
}

fn square(b: &Builder, x: &str) -> String {
    b.op("Pow", &[x, &b.float(2.0)])
}

/// It keeps the axes. With none, it changes nothing.
fn weighted_mean(b: &Builder, x: &str, weights: Option<&str>, axes: &[i64]) -> String {
    let mean = |x: &str| if axes.is_empty() { x.into() } else { b.reduce("ReduceMean", x, axes, true) };
    let Some(weights) = weights else { return mean(x) };
    // Padding may hold anything, even infinity.
    let kept = b.only_where(&b.op("Greater", &[weights, &b.float(0.0)]), x);
    b.div(&mean(&kept), &b.op("Max", &[&mean(weights), &b.float(1e-9)]))
}

fn variance(b: &Builder, x: &str, weights: Option<&str>, axes: &[i64]) -> String {
    let mean = weighted_mean(b, x, weights, axes);
    let floor = b.scaled(&b.add(&square(b, &mean), &b.float(1.0)), LEAST_VARIANCE);
    b.add(&weighted_mean(b, &square(b, &b.sub(x, &mean)), weights, axes), &floor)
}

/// About the same while it is small. A sample with a flat channel would otherwise outweigh all others.
fn damped(b: &Builder, ratio: &str) -> String {
    b.op("Log", &[&b.add(ratio, &b.float(1.0))])
}

/// One minus the cosine, as half the squared distance of the directions, which keeps its digits near 0.
fn cosine_distance(b: &Builder, pair: [String; 2], profile: &Profile) -> String {
    let axis = [profile.axis.map_or(-1, |axis| axis as i64)];
    let [y, float] = pair.map(|x| {
        let squares = b.add(&b.reduce("ReduceSum", &square(b, &x), &axis, true), &b.float(1e-20));
        b.div(&x, &b.op("Sqrt", &[&squares]))
    });
    b.scaled(&b.reduce("ReduceSum", &square(b, &b.sub(&y, &float)), &axis, false), 0.5)
}

/// Shaped like those of the label loss of this kind, which reads the same two values.
pub fn terms(b: &Builder, kind: LossKind, [y, float]: [String; 2], class_axis: Option<usize>) -> String {
    let soft = |logits: &str| b.scaled(logits, 1.0 / TEMPERATURE);
    let divergence = match (kind, class_axis) {
        (LossKind::CrossEntropy, Some(axis)) => {
            let [ours, theirs] = [&y, &float].map(|x| b.op_with("LogSoftmax", &[&soft(x)], &[("axis", axis.into())]));
            b.reduce("ReduceSum", &b.mul(&b.op("Exp", &[&theirs]), &b.sub(&theirs, &ours)), &[axis as i64], false)
        }
        (LossKind::BceWithLogits, _) => {
            let chance = b.op("Sigmoid", &[&soft(&float)]);
            let entropy = |x: &str| b.sub(&b.op("Softplus", &[&soft(x)]), &b.mul(&soft(x), &chance));
            b.sub(&entropy(&y), &entropy(&float))
        }
        (LossKind::L1, _) => return b.op("Abs", &[&b.sub(&y, &float)]),
        _ => return b.op("Pow", &[&b.sub(&y, &float), &b.float(2.0)]),
    };
    // This undoes what the temperature takes from the gradient.
    b.scaled(&divergence, TEMPERATURE * TEMPERATURE)
}
