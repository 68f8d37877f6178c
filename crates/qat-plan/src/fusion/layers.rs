//! Makes layers of GEMMs, convolutions and max pooling. A layer's results go through a chain while
//! they are still in the cache.

use qat_expr::chain::{Chain, Function, Kind, Slot, Store, Write};
use qat_graph::operators::window::Window;

use crate::plan::Plan;
use crate::step::{Layer, Step};

/// The operators that are GEMMs, or can be computed as such.
const GEMMS: [&str; 5] = [
    "MatMul",
    "Gemm",
    "Conv",
    "qat.ConvInputGrad",
    "qat.ConvWeightGrad",
];
/// The most taps in a pooling window, whose winner is saved in a byte.
const MAX_POOL_TAPS: usize = 255;

/// Makes a layer of each step that can be one. Its epilogue does only the node's own scaling and
/// bias so far.
pub fn wrap(plan: &mut Plan) {
    for index in 0..plan.steps.len() {
        let step = &plan.steps[index];
        if !is_layer(plan, step) {
            continue;
        }
        let own_operands = step.operands.len();
        let raw = plan.add_value(plan.values[step.results[0]].like());
        let epilogue = epilogue(plan, &plan.steps[index], raw);
        plan.steps[index].set_layer(Layer {
            own_operands,
            levels: [None; 2],
            raw,
            epilogue,
        });
    }
}

fn is_layer(plan: &Plan, step: &Step) -> bool {
    !step.touched().any(|slot| plan.is_empty(slot))
        && plan.values[step.results[0]].dtype.is_float()
        && (step.node.is_any(&GEMMS) || is_small_pool(step))
}

/// Returns whether a step is max pooling or its gradient, with a window that the kernels take and
/// without wanted indices.
fn is_small_pool(step: &Step) -> bool {
    let fits = |window: Window| {
        window.kernel.len() <= 3 && window.kernel.iter().product::<usize>() <= MAX_POOL_TAPS
    };
    step.node.is_any(&["MaxPool", "qat.MaxPoolGrad"])
        && step.wanted.get(1) != Some(&true)
        && Window::parse(&step.node, None).is_ok_and(fits)
}

/// Returns the chain for `alpha * raw + beta * bias`, as far as the node has those.
fn epilogue(plan: &Plan, step: &Step, raw: Slot) -> Chain {
    let shape = plan.shape(raw);
    let node = &step.node;
    let mut chain = Chain::over(&shape);
    let scaled = |chain: &mut Chain, term, attribute| match node.float(attribute) {
        Some(factor) if factor != 1.0 => {
            let factor = chain.float(factor);
            chain.apply(Function::Mul, &[term, factor])
        }
        _ => term,
    };
    let mut term = chain.read_broadcast(raw, &shape, Kind::Float);
    term = scaled(&mut chain, term, "alpha");
    if node.is_any(&["Conv", "Gemm"])
        && node.float("beta") != Some(0.0)
        && let Some(bias) = step.operand(2)
    {
        let spatial_axes = if node.is("Conv") { shape.len() - 2 } else { 0 };
        let bias = chain.read_broadcast(
            bias,
            &[plan.shape(bias), vec![1; spatial_axes]].concat(),
            Kind::Float,
        );
        let bias = scaled(&mut chain, bias, "beta");
        term = chain.apply(Function::Add, &[term, bias]);
    }
    chain.writes.push(Write {
        slot: step.results[0],
        term,
        store: Store::Each,
    });
    chain
}
