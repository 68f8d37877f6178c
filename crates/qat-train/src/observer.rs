//! The one observer of a job: it hears of the progress of every stage, and can cancel the job.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use qat_base::{ErrorKind, Monitor, Stage};
use qat_eval::scoring::Evaluation;
use qat_ranks::Group;

/// Something that has just happened in a job.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// An update was made.
    Step(&'a Progress),
    /// The eval data was scored.
    #[non_exhaustive]
    Evaluated {
        /// How many updates had been made.
        step: u64,
        /// The scores.
        evaluation: &'a Evaluation,
        /// Whether their loss is [mixed with distillation](Progress::includes_distillation).
        includes_distillation: bool,
    },
    /// A decision was made that the user should know of.
    Notice(&'a str),
    /// A stage other than the training steps has advanced. It comes about once a batch.
    #[non_exhaustive]
    Stage {
        /// What the job is doing.
        stage: Stage,
        /// How many units of the stage's work are done.
        done: usize,
        /// How many there are. It may be an estimate that changes.
        total: usize,
    },
}

/// Where training stands after an update.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The number of the update, from 1.
    pub step: u64,
    /// How many updates the run will make.
    pub total_steps: u64,
    /// The number of its epoch, from 1.
    pub epoch: u64,
    /// The loss of its batch, before the update.
    pub loss: f32,
    /// Whether that is a label loss which also counts the distance from the float model. The
    /// scores of a model file never do.
    pub includes_distillation: bool,
    /// Its learning rate.
    pub learning_rate: f32,
}

/// Passes a job's events to the user's callback, and remembers whether that has cancelled the job.
pub struct Observer<'a> {
    /// `None` on all ranks but rank 0.
    callback: Option<Callback<'a>>,
    is_cancelled: Cell<bool>,
    /// Several stages notice some of the same things.
    notices: RefCell<IndexSet<String>>,
}

type Callback<'a> = Box<dyn Fn(Event) -> ControlFlow<()> + 'a>;

impl<'a> Observer<'a> {
    /// Makes the observer of a job on these ranks. Only rank 0 calls its `callback`.
    pub fn new(ranks: &Group, callback: impl FnMut(Event) -> ControlFlow<()> + 'a) -> Self {
        let callback = RefCell::new(callback);
        let callback: Callback = Box::new(move |event| callback.borrow_mut()(event));
        Self {
            callback: ranks.is_root().then_some(callback),
            is_cancelled: Cell::new(false),
            notices: RefCell::default(),
        }
    }

    /// Tells of an event.
    pub fn tell(&self, event: Event) {
        if let Some(callback) = &self.callback
            && callback(event).is_break()
        {
            self.is_cancelled.set(true);
        }
    }

    /// Tells of a decision, unless it has been told before.
    pub fn notice(&self, text: &str) {
        if self.notices.borrow_mut().insert(text.into()) {
            self.tell(Event::Notice(text));
        }
    }

    /// Tells of each of these decisions.
    pub fn notices<'t>(&self, texts: impl IntoIterator<Item = &'t String>) {
        for text in texts {
            self.notice(text);
        }
    }

    /// Returns the decisions that it has told of, in their order.
    pub fn notices_so_far(&self) -> Vec<String> {
        self.notices.borrow().iter().cloned().collect()
    }

    /// Whether the callback has asked for the job to end.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.get()
    }
}

impl Monitor for Observer<'_> {
    fn progress(&self, stage: Stage, done: usize, total: usize) -> Result<()> {
        if !self.is_cancelled() {
            self.tell(Event::Stage { stage, done, total });
        }
        ensure!(
            !self.is_cancelled(),
            ErrorKind::Cancelled.error(format!("cancelled while {stage}"))
        );
        Ok(())
    }

    fn notice(&self, text: &str) {
        Observer::notice(self, text);
    }
}

/// A monitor for work between two steps. It never fails: a run that is cancelled ends after its
/// step, where it can save.
pub(crate) struct BetweenSteps<'a>(pub &'a dyn Monitor);

impl Monitor for BetweenSteps<'_> {
    fn progress(&self, stage: Stage, done: usize, total: usize) -> Result<()> {
        _ = self.0.progress(stage, done, total);
        Ok(())
    }

    fn notice(&self, text: &str) {
        self.0.notice(text);
    }
}
