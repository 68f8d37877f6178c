//! Reads the *integer forms* of a quantized model, whose layers take integers. One is QOperator,
//! with nodes such as QLinearConv. The other is dynamic quantization, with DynamicQuantizeLinear and
//! MatMulInteger.
//!
//! [`lower`] writes each such node as the float operator that it stands for, between Q and DQ nodes.
//! So no other pass knows these forms. Constants keep their names, and after an export
//! [`Lowered::numbers_into`] copies their new values to the user's own nodes.
//!
//! | File | Its part |
//! |---|---|
//! | `writer.rs` | Follows levels through the graph, and writes their Q and DQ |
//! | `qlinear.rs` | The nodes of QOperator form |
//! | `products.rs` | MatMulInteger and ConvInteger, with the Cast and the Mul after them |
//! | `fused.rs` | onnxruntime's fused layers, such as QAttention |
//! | `ranges.rs` | Finds the scales that are measured at run time |
//! | `constants.rs` | The constants that are added or rearranged, and the way back |

mod constants;
mod fused;
mod products;
mod qlinear;
mod ranges;
mod writer;

use anyhow::{Context, Result};
use qat_graph::operators::integer::DYNAMIC_FAKE_QUANT;
use qat_graph::{Graph, Model, Node, UseDef};

use constants::Borrowed;
use products::Products;
use writer::{Rule, Writer};

/// A model with no integer form left, and the way back to its source.
pub struct Lowered {
    /// The model in QDQ form. It is not meant for a file, as it may hold operators of ours.
    pub model: Model,
    /// The stored weights that the source multiplies with integers.
    pub weights: Vec<MultipliedWeight>,
    /// The constants that stand for the source's under another name or in another layout.
    borrowed: Vec<Borrowed>,
}

/// A weight that an integer kernel multiplies with 8-bit activations.
pub struct MultipliedWeight {
    /// The source's node, as messages name it.
    pub node: String,
    /// The name of the levels in the lowered model.
    pub levels: String,
}

/// Whether the node belongs to one of the integer forms.
pub fn is_integer_form(node: &Node) -> bool {
    node.is("DynamicQuantizeLinear") || node.is_any(&products::KINDS) || rule(node).is_some()
}

/// Whether any node of the graph, or of its subgraphs, belongs to one of the integer forms.
pub fn has_integer_form(graph: &Graph) -> bool {
    let graphs = graph.with_nested().into_iter();
    graphs.flat_map(|graph| &graph.nodes).any(is_integer_form)
}

/// Rewrites a model in QDQ form, or returns `None` if it has no integer form. The same source always
/// gives the same names.
///
/// Fails on such a node that lacks an input. Nodes that nothing reads any more are left to pruning.
pub fn lower(source: &Model) -> Result<Option<Lowered>> {
    if !has_integer_form(&source.graph) {
        return Ok(None);
    }
    let mut model = source.clone();
    model.graph.sort()?;
    let mut writer = Writer::new(&model);
    lower_graph(&mut model.graph, &mut writer)?;
    let borrowed = writer.constants.store_in(&mut model.graph);
    Ok(Some(Lowered {
        model,
        weights: writer.weights,
        borrowed,
    }))
}

/// Lowers the nodes of a graph in their order, and those of its subgraphs.
fn lower_graph(graph: &mut Graph, writer: &mut Writer) -> Result<()> {
    let products = Products::find(graph, writer);
    for mut node in std::mem::take(&mut graph.nodes) {
        for inner in node.subgraphs_mut() {
            lower_graph(inner, writer)?;
        }
        writer.b.enter(node.output(0).unwrap_or_default());
        if let Some(rule) = rule(&node) {
            rule(writer, &node).with_context(|| node.describe())?;
        } else if !products.replace(&node, writer) {
            writer.keep(node);
        }
        graph.nodes.extend(writer.b.take_nodes());
    }
    Ok(())
}

/// Returns the rule of a node that is lowered by itself.
fn rule(node: &Node) -> Option<Rule> {
    qlinear::rule(node).or_else(|| fused::rule(node))
}

impl Lowered {
    /// Gives the source the numbers of `exported`, which is an export of the lowered model.
    pub fn numbers_into(&self, source: &mut Model, exported: &Model) {
        constants::copy_back(&self.borrowed, &exported.graph, &mut source.graph);
    }
}

/// Lists the values that a fused graph quantizes with their own range. The graph may be expanded.
pub fn dynamic_activations(graph: &Graph) -> Vec<&str> {
    let use_def = UseDef::new(graph);
    let has_found_scale = |node: &Node| {
        let producer = node.input(1).and_then(|scale| use_def.producer(scale));
        node.is("qat.FakeQuant") && producer.is_some_and(|node| node.is("qat.StopGradient"))
    };
    let quantizers = graph.nodes.iter();
    quantizers
        .filter(|node| node.is(DYNAMIC_FAKE_QUANT) || has_found_scale(node))
        .filter_map(|node| node.input(0))
        .collect()
}

/// Tells of the first product that still computes with integers in a normalized graph.
pub fn integer_product_notice(graph: &Graph) -> Option<String> {
    let mut nodes = graph.nodes.iter();
    let product = nodes.find(|node| node.is_any(&products::KINDS))?;
    Some(format!(
        "no gradient crosses {}, as its result is not simply cast to floats and scaled; \
         its weight does not train, nor do those that only lead to it",
        product.describe()
    ))
}
