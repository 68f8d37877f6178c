//! Checks labels that rest on an assumption: that sorting their names gives the model's order, or
//! that the only column of whole numbers holds them.

use anyhow::{Context, Result, bail, ensure};
use qat_base::{ErrorKind, Monitor, Stage};
use qat_data::{ClassSource, Classes, Dataset, Feed, LabelGuess, Order, listed};
use qat_graph::{Graph, Tensor};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::graph_analysis::OutputKind;
use qat_passes::loss::{Head, LossKind, LossOptions};
use qat_passes::pipeline::ModelSignature;
use qat_runtime::{Buffer, Device, Session};

use super::class_order::Confusion;
use crate::data::{describe, min_batch_size};
use crate::prediction::{argmax, threshold};

/// The model is run on about so many samples.
const SAMPLES_SEEN: usize = 1024;
const MIN_PER_CLASS: usize = 5;
const MAX_PER_CLASS: usize = 64;
/// Where many classes make for more samples, so many are tried first. If the model gets half of
/// them right, the labels are taken to be its own.
const FIRST_GLANCE: usize = 128;
/// A single score must do this well on a guessed column of 0 and 1, which may as well be a feature.
const MIN_BALANCED_ACCURACY: f64 = 0.65;
const BATCH_SIZE: usize = 16;

/// What a model answers for each sample, as far as labels are concerned.
#[derive(Clone, Copy, PartialEq)]
pub enum AnswerKind {
    /// One of so many classes, if their number is known.
    Classes(Option<usize>),
    /// One number, which may be a score for yes or no.
    Score,
    /// Anything else, such as an image or an embedding.
    Other,
}

/// The check of a dataset's labels against a model.
pub struct LabelCheck<'a> {
    /// The model, which is run on some of the data.
    pub model: &'a AnalyzedModel,
    /// The loss with which the model will meet the data.
    pub loss: LossOptions,
    /// Where the model runs.
    pub device: &'a Device,
    /// Hears of each batch, and may cancel.
    pub monitor: &'a dyn Monitor,
}

/// A graph that answers with a class for each sample. Its last input takes the labels.
struct Classifier {
    graph: Graph,
    head: Head,
}

/// Whether the labels rest on an assumption, so that there is anything to check.
pub fn are_labels_in_doubt(data: &Dataset) -> bool {
    data.may_guess_labels() || classes_to_check(data).is_some()
}

/// Returns the data's classes, unless an earlier command was given their order and has stored it.
fn classes_to_check(data: &Dataset) -> Option<&Classes> {
    data.classes()
        .filter(|classes| classes.is_assumed || classes.source == ClassSource::Given)
}

impl LabelCheck<'_> {
    /// Refuses labels that are not the model's. If the loss reads none, it returns the data
    /// without them instead.
    pub fn apply(&self, data: &Dataset) -> Result<Dataset> {
        if !are_labels_in_doubt(data) || self.loss.on.len() > 1 {
            return Ok(data.clone());
        }
        // What is wrong with the model is left for the job itself to report.
        let Ok(signature) = self.model.signature(&self.loss) else {
            return Ok(data.clone());
        };
        if signature.predicts_next_token {
            return Ok(data.clone());
        }
        let classifier = self.classifier(&signature);
        let output = match &classifier {
            Some(Classifier { head, .. }) if head.class_axis.is_some() => {
                AnswerKind::Classes(head.class_count)
            }
            Some(_) if !matches!(self.loss.kind, LossKind::Mse | LossKind::L1) => AnswerKind::Score,
            _ => AnswerKind::Other,
        };
        let are_needed = self.loss.kind.reads_labels() && !signature.has_own_loss;
        let guess = data.label_guess(&signature.inputs);
        if let Some(guess) = guess
            .as_ref()
            .filter(|guess| are_needed || guess.shifts_features)
        {
            check_guess(guess, output, are_needed).with_context(|| describe(data))?;
        }
        let Some(classifier) = classifier else {
            return Ok(data.clone());
        };
        let binary_guess = if output == AnswerKind::Score {
            guess.as_ref()
        } else {
            None
        };
        match self.check_fit(&classifier, data, binary_guess) {
            Ok(()) => Ok(data.clone()),
            Err(error) if are_needed || ErrorKind::of(&error) == Some(ErrorKind::Cancelled) => {
                Err(error)
            }
            Err(_) => {
                data.tell("its labels do not fit the model's classes, and are left out".into());
                Ok(data.ignoring_labels())
            }
        }
    }

    /// Returns the model as a classifier, if it gives one class or one score for each sample.
    fn classifier(&self, signature: &ModelSignature) -> Option<Classifier> {
        let has_no_classes = matches!(
            signature.profile.meaning,
            OutputKind::Embedding | OutputKind::Detections
        );
        if has_no_classes && !self.loss.kind.reads_labels() {
            return None;
        }
        let mut kinds = vec![LossKind::CrossEntropy];
        if signature.has_one_number_a_sample {
            kinds.push(LossKind::BceWithLogits);
        }
        let graph_for = |kind| {
            let loss = LossOptions {
                kind,
                distill: Vec::new(),
                class_weights: Vec::new(),
                ..self.loss.clone()
            };
            self.model.scoring_graph(&loss, None).ok()
        };
        let (graph, heads) = kinds.into_iter().find_map(graph_for)?;
        let head = heads.into_iter().next()?;
        let labels = graph
            .inputs
            .last()
            .filter(|input| Some(&input.name) == head.expected.as_ref())?;
        let has_one_label = head.class_axis.is_none()
            || labels
                .shape
                .iter()
                .flatten()
                .skip(1)
                .all(|extent| extent.size() == Some(1));
        has_one_label.then_some(Classifier { graph, head })
    }

    /// Compares the labels with the number of the model's classes, and with its answers.
    fn check_fit(
        &self,
        classifier: &Classifier,
        data: &Dataset,
        guess: Option<&LabelGuess>,
    ) -> Result<()> {
        let classes = classes_to_check(data);
        if classes.is_none() && guess.is_none() {
            return Ok(());
        }
        let inputs = &classifier.graph.inputs;
        let head = &classifier.head;
        // Labels that cannot be read at all have the more exact error.
        if let Some(classes) = classes
            && data.labels(&inputs[..inputs.len() - 1]).is_some()
        {
            let class_count = if head.class_axis.is_some() {
                head.class_count
            } else {
                Some(2)
            };
            check_class_count(classes, class_count).with_context(|| describe(data))?;
        }
        let samples = data.select(inputs)?;
        let all_rows = Vec::from_iter(0..samples.count()?);
        let labels = samples
            .only(&inputs[inputs.len() - 1].name)
            .batch(&all_rows)?
            .remove(0)
            .to_i64()
            .into_owned();
        let rows = rows_of_each_class(&labels);
        if rows.len() > SAMPLES_SEEN {
            let few: Vec<usize> = rows
                .iter()
                .copied()
                .step_by(rows.len() / FIRST_GLANCE)
                .collect();
            if self.confusion(classifier, data, &few)?.balanced_accuracy() >= 0.5 {
                return Ok(());
            }
        }
        let confusion = self.confusion(classifier, data, &rows)?;
        match (classes, guess) {
            (Some(classes), _) => check_order(classes, &confusion, data),
            (None, Some(guess)) if confusion.balanced_accuracy() < MIN_BALANCED_ACCURACY => {
                bail!(
                    "{}: {}",
                    describe(data),
                    doubt(guess, "the model's answers do not follow it")
                )
            }
            _ => Ok(()),
        }
    }

    /// Counts the model's answers for these samples.
    fn confusion(
        &self,
        classifier: &Classifier,
        data: &Dataset,
        rows: &[usize],
    ) -> Result<Confusion> {
        let Classifier { graph, head } = classifier;
        let mut graph = graph.clone();
        // Without the loss, a label that is out of range is left for its own check.
        graph.outputs.retain(|info| info.name == head.output);
        graph.prune();
        let inputs = &classifier.graph.inputs;
        graph.inputs.clone_from(inputs);
        let all = data.select(inputs)?;
        let min_size = min_batch_size(&all);
        let batch_size = if all.fixed_batch_size().is_some() {
            min_size
        } else {
            BATCH_SIZE
        };
        let count = rows.len() / min_size * min_size;
        let mut confusion = Confusion::default();
        if count == 0 || graph.outputs.is_empty() {
            return Ok(confusion);
        }
        let samples = data.subset(&rows[..count]).select(inputs)?;
        let order = Order::plain(count, batch_size);
        let mut feed = Feed::new(&samples, order, 0..order.steps_per_epoch())?;
        let mut session = Session::new(graph, self.device)?;
        for step in 0..order.steps_per_epoch() {
            self.monitor.progress(
                Stage::CheckingData,
                step as usize,
                order.steps_per_epoch() as usize,
            )?;
            let place = || {
                format!(
                    "{}, {}",
                    describe(data),
                    samples.describe_rows(&Vec::from_iter(order.position(step).1))
                )
            };
            for part in feed.next_batch()? {
                let labels = part.tensors[inputs.len() - 1].to_i64().into_owned();
                let mut outputs = session
                    .run(part.tensors.into_iter().map(Buffer::from).collect())
                    .with_context(place)?;
                let output = outputs.remove(0).into_host()?;
                for (label, answer) in labels.iter().zip(answers(head, &output, labels.len())) {
                    confusion.add(*label as usize, answer);
                }
            }
        }
        Ok(confusion)
    }
}

/// Returns the class that an output chooses for each of so many samples.
fn answers(head: &Head, output: &Tensor, samples: usize) -> Vec<usize> {
    let values = output.to_f32();
    let answer = |scores: &[f32]| match *scores {
        [score] => usize::from(score > threshold(head)),
        _ => argmax(scores.iter().copied()),
    };
    values
        .chunks((values.len() / samples).max(1))
        .map(answer)
        .collect()
}

/// Chooses about equally many samples of each class, spread evenly over the data.
fn rows_of_each_class(labels: &[i64]) -> Vec<usize> {
    let mut rows: Vec<usize> = (0..labels.len()).filter(|&row| labels[row] >= 0).collect();
    rows.sort_by_key(|&row| labels[row]);
    let classes = || rows.chunk_by(|&a, &b| labels[a] == labels[b]);
    let wanted = (SAMPLES_SEEN / classes().count().max(1)).clamp(MIN_PER_CLASS, MAX_PER_CLASS);
    classes()
        .flat_map(|class| {
            class
                .iter()
                .copied()
                .step_by((class.len() / wanted).max(1))
                .take(wanted)
        })
        .collect()
}

/// Refuses names whose numbers cannot be those of a model with so many classes.
pub fn check_class_count(classes: &Classes, class_count: Option<usize>) -> Result<()> {
    let named = classes.names.len();
    let Some(class_count) = class_count.filter(|&count| count != named) else {
        return Ok(());
    };
    let names = listed(&classes.names);
    match classes.source {
        ClassSource::Sorted if classes.are_own_numbers() && named < class_count => Ok(()),
        ClassSource::Sorted => bail!(
            "the model has {class_count} classes, but the data names {named} ({names}), so their \
             numbers are not known; list all of the model's classes in its order with `classes`"
        ),
        ClassSource::Config => bail!(
            "the model has {class_count} classes, but the id2label of config.json names {named} \
             ({names}); list the model's classes in its order with `classes`"
        ),
        ClassSource::Given | ClassSource::Stored => Ok(()),
    }
}

/// Refuses an order of the classes that the model's answers contradict. One that the user gave may
/// be meant so, and gets only a notice.
fn check_order(classes: &Classes, confusion: &Confusion, data: &Dataset) -> Result<()> {
    const MAX_NAMES_SPELLED: usize = 20;
    let Some(better) = confusion.far_better_order(classes.names.len()) else {
        return Ok(());
    };
    let names: Vec<&str> = better
        .order
        .iter()
        .map(|&class| classes.names[class].as_str())
        .collect();
    let finding = format!(
        "the model seems to have its classes in another order: it gets {:.0}% of {} samples right \
         with {}, and {:.0}% with {}",
        100.0 * confusion.accuracy(),
        confusion.total(),
        listed(&classes.names),
        100.0 * better.accuracy,
        listed(&names)
    );
    if classes.source == ClassSource::Given {
        data.tell(format!("{finding}; it keeps the order of `classes`"));
        return Ok(());
    }
    let example = if names.len() <= MAX_NAMES_SPELLED {
        format!(", as in `classes='{}'`", names.join(","))
    } else {
        String::new()
    };
    bail!(
        "{}: {finding}; say which order is meant with `classes`{example}",
        describe(data)
    )
}

/// Refuses a guessed column of labels whose values do not suit the model's output.
///
/// `are_needed` says whether the loss reads the labels.
pub fn check_guess(guess: &LabelGuess, output: AnswerKind, are_needed: bool) -> Result<()> {
    let LabelGuess {
        least,
        greatest,
        is_last,
        shifts_features,
        ..
    } = *guess;
    match output {
        AnswerKind::Classes(class_count) => {
            let class_count = class_count.map_or(f64::INFINITY, |count| count as f64);
            // Labels that nothing reads may also count from 1.
            let fits = least >= 0.0 && greatest < class_count
                || !are_needed && (is_last || least >= 1.0 && greatest <= class_count);
            ensure!(
                fits,
                doubt(
                    guess,
                    &format!("its values {least} to {greatest} are not the model's classes")
                )
            );
        }
        AnswerKind::Score if least >= 0.0 && greatest <= 1.0 && (is_last || !shifts_features) => {}
        AnswerKind::Score | AnswerKind::Other => bail!(doubt(guess, "a target need not be one")),
    }
    Ok(())
}

/// Returns the message for a guessed column that may not hold the labels.
fn doubt(guess: &LabelGuess, reason: &str) -> String {
    format!(
        "no column is named 'label' or 'target'. Only '{}' holds whole numbers, but {reason}; \
         name the column of the answers with `label_column`, or one that the model does not take \
         with `skip_column`",
        guess.column
    )
}
