//! One step of a plan: a node, or several that have been fused.

use qat_expr::Update;
use qat_expr::chain::{Chain, Slot};
use qat_graph::Node;

use crate::attention::ScorePass;
use crate::levels::Levels;

/// One unit of work for a device.
#[derive(Clone)]
pub struct Step {
    /// The operator. A layer computes it; in other fused steps it serves only for messages.
    pub node: Node,
    /// What the step does, if it has been fused.
    pub fused: Option<Fused>,
    /// The values that it reads, with `None` for an optional input that is left out.
    pub operands: Vec<Option<Operand>>,
    /// The values that it computes.
    pub results: Vec<Slot>,
    /// For each result, whether anything reads it.
    pub wanted: Vec<bool>,
    /// Whether only gradients depend on it, so that it may trade precision for speed.
    pub is_backward: bool,
}

/// A value that a step reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operand {
    /// The value's position in the plan.
    pub slot: Slot,
    /// Whether nothing reads the value afterwards, so that the step may overwrite it.
    pub is_last_use: bool,
}

impl Operand {
    /// Returns an operand that is not known to be a last use.
    pub(crate) fn new(slot: Slot) -> Self {
        Self {
            slot,
            is_last_use: false,
        }
    }
}

/// What a fused step does.
#[derive(Clone, Debug)]
pub enum Fused {
    /// Runs elementwise work in one pass.
    Chain(Chain),
    /// Sums the squares of all elements of all operands, which are the gradients of the parameters
    /// with these names.
    SumOfSquares(Vec<String>),
    /// Updates many parameters at once.
    Update(Update),
    /// Runs a GEMM, a convolution or max pooling, with an epilogue.
    Layer(Layer),
    /// Makes one pass over attention's scores.
    Scores(ScorePass),
}

/// A step whose result goes through a chain while it is still in the cache.
///
/// The step's node says what it computes, from its first operands. Its results are the epilogue's
/// writes.
#[derive(Clone, Debug)]
pub struct Layer {
    /// How many of the step's operands are the node's.
    pub(crate) own_operands: usize,
    /// For each of the first two operands, its quantizer if it is stored as levels.
    pub levels: [Option<Levels>; 2],
    /// The result of the GEMM or the pooling. It is never stored: only the epilogue reads it.
    pub raw: Slot,
    /// The chain that adds any bias, and may go on with the steps that followed.
    pub epilogue: Chain,
}

impl Step {
    pub(crate) fn new(
        node: Node,
        operands: impl IntoIterator<Item = Option<Slot>>,
        results: Vec<Slot>,
    ) -> Self {
        let operands = operands
            .into_iter()
            .map(|slot| slot.map(Operand::new))
            .collect();
        Self {
            node,
            fused: None,
            operands,
            wanted: vec![true; results.len()],
            results,
            is_backward: false,
        }
    }

    /// Returns the value that is the operand at this position, if there is one.
    pub fn operand(&self, index: usize) -> Option<Slot> {
        let operand = self.operands.get(index)?;
        operand.map(|operand| operand.slot)
    }

    /// Yields the values that the step reads, in the order of its operands.
    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        self.operands.iter().flatten().map(|operand| operand.slot)
    }

    /// Yields the values that the step reads, and then those that it computes.
    pub(crate) fn touched(&self) -> impl Iterator<Item = Slot> {
        self.reads().chain(self.results.iter().copied())
    }

    /// Returns the chain, if the step is one.
    pub fn chain(&self) -> Option<&Chain> {
        match &self.fused {
            Some(Fused::Chain(chain)) => Some(chain),
            _ => None,
        }
    }

    /// Returns the layer, if the step is one.
    pub fn layer(&self) -> Option<&Layer> {
        match &self.fused {
            Some(Fused::Layer(layer)) => Some(layer),
            _ => None,
        }
    }

    /// Returns the pass over attention's scores, if the step is one.
    pub fn score_pass(&self) -> Option<&ScorePass> {
        match &self.fused {
            Some(Fused::Scores(pass)) => Some(pass),
            _ => None,
        }
    }

    /// Returns the step's own chain, or its layer's epilogue.
    pub fn any_chain(&self) -> Option<&Chain> {
        self.chain().or(self.layer().map(|layer| &layer.epilogue))
    }

    /// Makes the step run a chain, with the chain's reads as operands and its writes as results.
    pub(crate) fn set_chain(&mut self, chain: Chain) {
        self.operands = chain
            .reads
            .iter()
            .map(|read| Some(Operand::new(read.slot)))
            .collect();
        self.take_results_from(&chain);
        self.fused = Some(Fused::Chain(chain));
    }

    /// Makes the step run a layer. After the node's own operands come the quantizers' scales and
    /// zero points, and then the epilogue's reads.
    pub(crate) fn set_layer(&mut self, layer: Layer) {
        let parameters = layer
            .levels
            .iter()
            .flatten()
            .flat_map(|levels| [levels.scale, levels.zero_point]);
        let reads = layer
            .epilogue
            .reads
            .iter()
            .map(|read| read.slot)
            .filter(|&slot| slot != layer.raw);
        self.operands.truncate(layer.own_operands);
        self.operands
            .extend(parameters.chain(reads).map(|slot| Some(Operand::new(slot))));
        self.take_results_from(&layer.epilogue);
        self.fused = Some(Fused::Layer(layer));
    }

    /// Makes the step a pass over attention's scores.
    pub(crate) fn set_score_pass(&mut self, mut pass: ScorePass) {
        let reads = pass.reads().into_iter();
        self.operands = reads.map(|slot| Some(Operand::new(slot))).collect();
        self.take_results_from(&pass.chain);
        self.fused = Some(Fused::Scores(pass));
    }

    fn take_results_from(&mut self, chain: &Chain) {
        self.results = chain.writes.iter().map(|write| write.slot).collect();
        self.wanted = vec![true; self.results.len()];
    }
}
