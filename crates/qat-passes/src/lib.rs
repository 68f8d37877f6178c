//! The passes from a user's model to training artifacts, and back.
//!
//! Start with [`analysis::AnalyzedModel`], which holds a model and all that is worked out about it.
//! [`pipeline`] builds graphs from that, by running the other passes in their order:
//!
//! 1. [`normalize`] brings the graph to the one form that the others expect.
//! 2. [`quantizers`] puts FakeQuant in place of Q and DQ, and ties related scales.
//! 3. [`parameters`] tells weights from other constants, with the help of [`analysis`].
//! 4. [`loss`] adds a loss, and [`expand`] spells out the composite operators.
//! 5. [`backward`] adds the gradients, and [`optimizer`] writes the update.
//!
//! After training, [`export`] writes the new numbers into the user's model. Each pass takes a graph
//! by reference and returns a new one, and none keeps state.
//!
//! Internal to `qat`: this crate has no stable API.

pub mod analysis;
pub mod backward;
pub mod batch_norm;
pub mod constants;
pub mod control;
pub mod encoder_decoder;
pub mod expand;
pub mod export;
pub mod float_model;
pub mod functions;
pub mod graph_analysis;
pub mod integer_forms;
pub mod loss;
pub mod normalize;
pub mod optimizer;
pub mod ort;
pub mod packed;
pub mod parameters;
pub mod pipeline;
mod probe;
pub mod quantizers;
mod rewrite;
pub mod survey;

#[cfg(test)]
mod testing;
