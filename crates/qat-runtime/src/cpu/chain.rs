//! Chains of elementwise operators, bound to the places of their operands.

use qat_kernels_cpu::{Expression, Operand, Sink};
use qat_plan::Slot;
use qat_plan::chain::{Chain, Read};
use qat_plan::memory::Memory;

use super::slices::OperandSlices;

/// A chain that is ready to run, and the slots that it reads.
pub struct BoundChain {
    expression: Expression,
    /// The slot of each operand, or `None` for the raw result of the layer that the chain follows.
    reads: Vec<Option<Slot>>,
}

impl BoundChain {
    /// Compiles the chain of the step with this index. If the chain is a layer's epilogue, `raw` is
    /// the slot of that layer's result, which is never stored.
    pub fn new(chain: &Chain, memory: &Memory, step: usize, raw: Option<Slot>) -> Self {
        let stored = |read: &Read| Some(read.slot).filter(|&slot| Some(slot) != raw);
        let operand = |read: &Read| {
            let view = &memory.views[stored(read)?];
            Some(Operand {
                element: view.element,
                strides: view.strides_as(&read.shape),
            })
        };
        let operands: Vec<_> = chain.reads.iter().map(operand).collect();
        let expression = Expression::new(chain, &memory.orders[step], &operands);
        Self {
            expression,
            reads: chain.reads.iter().map(stored).collect(),
        }
    }

    /// Gives the chain the memory of one call. The sink runs by itself, or takes a layer's results.
    pub fn sink<'a>(
        &'a self,
        operands: &OperandSlices<'a>,
        results: Vec<&'a mut [u8]>,
    ) -> Sink<'a> {
        let bytes = |read: &Option<Slot>| read.map_or(&[][..], |slot| operands.bytes(slot));
        self.expression
            .bind(self.reads.iter().map(bytes).collect(), results)
    }
}
