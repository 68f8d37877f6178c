//! Oscillation dampening, after Nagel et al. (arXiv 2203.11086): narrow weights are pulled toward
//! the levels that they round to.
//!
//! Their penalty goes through the optimizer. Ours is decoupled from it like AdamW's weight decay,
//! so that one strength suits every loss.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use qat_base::ErrorKind;
use qat_graph::operators::quantize::spread;
use qat_graph::{Builder, DType, Graph, QuantSpecExt, Tensor, ValueInfo, known_dims};
use qat_passes::expand::expand_composites;
use qat_passes::quantizers::{Origin, Quantizer};
use qat_runtime::Session;

use crate::module::Module;
use crate::state::State;

/// The pulls of so many steps are applied together.
const INTERVAL: u64 = 4;
/// The share of the run before the pull starts.
const DELAY: f32 = 0.25;

/// The pull on a module's weights of 4 bits or fewer.
pub struct Dampening {
    /// Takes the pull and some tensors of the state, and returns the moved weights.
    session: Session,
    /// The name of the weight that each output replaces.
    weights: Vec<String>,
    strength: f32,
    /// The pull that has built up since it was last applied.
    pub pending_pull: f32,
}

impl Dampening {
    /// Returns `None` if it would do nothing.
    pub fn new(module: &Module, strength: f32) -> Result<Option<Self>> {
        ensure!(
            strength >= 0.0 && strength.is_finite(),
            ErrorKind::InvalidOption.error(format!(
                "the dampening is {strength}, but must be 0 or more"
            ))
        );
        if strength == 0.0 {
            return Ok(None);
        }
        let description = module.folder.description();
        let state = module.state.lock();
        // A weight with several quantizers is pulled toward the first one's levels.
        let mut unclaimed: HashSet<&String> = description.parameters.iter().collect();
        let narrow = description
            .quantizers
            .iter()
            .filter(|quantizer| is_on_narrow_weight(quantizer, &state));
        let quantizers: Vec<&Quantizer> = narrow
            .filter(|quantizer| unclaimed.remove(&quantizer.tensor))
            .collect();
        if quantizers.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            session: Session::new(
                expand_composites(&pull_graph(&quantizers, &state))?,
                &module.device,
            )?,
            weights: quantizers
                .iter()
                .map(|quantizer| quantizer.tensor.clone())
                .collect(),
            strength,
            pending_pull: 0.0,
        }))
    }

    /// Adds the pull of the update that has just been made, and moves the weights if that is due.
    pub fn step(
        &mut self,
        module: &Module,
        learning_rate: f32,
        step: u64,
        total_steps: u64,
    ) -> Result<()> {
        let ramp = (step as f32 / total_steps as f32 - DELAY).max(0.0) / (1.0 - DELAY);
        self.pending_pull += self.strength * ramp * learning_rate;
        if self.pending_pull == 0.0 || !step.is_multiple_of(INTERVAL) {
            return Ok(());
        }
        let mut state = module.state.lock();
        let mut inputs = vec![Tensor::scalar(std::mem::take(&mut self.pending_pull)).into()];
        for info in &self.session.graph().inputs[1..] {
            inputs.push(state.tensor(&info.name)?.clone());
        }
        for (name, moved) in self.weights.iter().zip(self.session.start(inputs)?) {
            module
                .device
                .release(std::mem::replace(&mut state.tensors[name], moved));
        }
        Ok(())
    }
}

/// Whether a quantizer has 4 bits or fewer, and applies to a weight as the state holds it.
fn is_on_narrow_weight(quantizer: &Quantizer, state: &State) -> bool {
    let names = [&quantizer.tensor, &quantizer.scale, &quantizer.zero_point];
    let [Some(weight), Some(scale), Some(_)] = names.map(|name| state.tensors.get(name)) else {
        return false;
    };
    let fits = quantizer
        .spec
        .check_shapes(&known_dims(weight.shape()), &known_dims(scale.shape()))
        .is_ok();
    quantizer.origin != Origin::Activation && quantizer.spec.dtype.bits() <= 4 && fits
}

/// Builds the graph that moves each weight by `min(pull / scale, 1)` of the way to its level.
fn pull_graph(quantizers: &[&Quantizer], state: &State) -> Graph {
    let mut graph = Graph::default();
    for name in quantizers
        .iter()
        .flat_map(|own| [&own.tensor, &own.scale, &own.zero_point])
    {
        if graph.inputs.iter().all(|info| info.name != *name) {
            let tensor = &state.tensors[name];
            graph
                .inputs
                .push(ValueInfo::fixed(name, tensor.dtype(), tensor.shape()));
        }
    }
    let b = Builder::beside(&graph);
    let pull = b.fresh("pull");
    for Quantizer {
        tensor: weight,
        scale,
        zero_point,
        spec,
        ..
    } in quantizers
    {
        let level = b.multi(
            "qat.FakeQuant",
            &[weight, scale, zero_point],
            &spec.to_attributes(),
            1,
        );
        let share = b.op("Min", &[&b.div(&pull, scale), &b.float(1.0)]);
        let moved = b.add(
            weight,
            &b.mul(&b.sub(&level[0], weight), &spread(&b, spec, &share, weight)),
        );
        graph.outputs.push(ValueInfo::fixed(
            &moved,
            DType::Float32,
            state.tensors[weight].shape(),
        ));
    }
    graph
        .inputs
        .insert(0, ValueInfo::fixed(&pull, DType::Float32, &[]));
    graph.nodes = b.take_nodes();
    graph
}
