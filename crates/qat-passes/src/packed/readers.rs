//! Finds the nodes that read packed weights, and puts others in their place.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use qat_graph::{DType, Fact, Facts, Graph, Model, Names, Node, Tensor};

use super::layout::Layout;
use super::weight::{NamedConstant, PackedWeight};
use super::{GATHER_BLOCK_QUANTIZED, MATMUL_NBITS};
use crate::constants::writable_constants;

// The positions of the inputs that both operators have in the same place.
const SCALES: usize = 2;
const ZERO_POINTS: usize = 3;
// The positions of the inputs that only MatMulNBits has.
const GROUP_INDICES: usize = 4;
const BIAS: usize = 5;

/// The operators that may lie between a constant and the node that reads it as a weight.
const VIEWS: [&str; 2] = ["Reshape", "Cast"];

/// The packed weights of a model, and the nodes that read them.
pub struct Readers {
    /// The weights, by the names of their levels.
    pub weights: IndexMap<String, PackedWeight>,
    /// The constants that are reshaped or widened, by the name of the result. A tied table is
    /// reshaped for its lookup, and scales may be stored as float16.
    views: HashMap<String, NamedConstant>,
}

/// Returns the packed weights that the passes can read. A node with any other stays as it is, and
/// is reported as unsupported.
pub fn packed_weights(model: &Model) -> Vec<PackedWeight> {
    Readers::of(model).weights.into_values().collect()
}

impl Readers {
    /// Finds the weights whose constants nothing reads in another way. Both of our forms change
    /// their shapes, which every reader must expect.
    pub fn of(model: &Model) -> Self {
        let graphs = model.graph.with_nested();
        let nodes = || graphs.iter().flat_map(|graph| &graph.nodes);
        let mut found = Self {
            weights: IndexMap::new(),
            views: HashMap::new(),
        };
        if !nodes().any(|node| levels_input(node).is_some()) {
            return found;
        }
        let constants = writable_constants(&model.graph);
        for node in nodes().filter(|node| node.is_any(&VIEWS)) {
            if let (Some(name), Some(view)) = (node.output(0), view_of(node, &constants)) {
                found.views.insert(name.into(), view);
            }
        }

        // The constants that are read in any other way than as part of one weight.
        let mut spoiled = HashSet::new();
        let mut owners = HashMap::new();
        for node in nodes() {
            if found.is_view(node) {
                continue;
            }
            let inputs = node.inputs.iter().map(|name| found.origin(name).to_owned());
            let Some(weight) = found.weight_of(node, &constants) else {
                spoiled.extend(inputs);
                continue;
            };
            let levels = weight.levels.name.clone();
            for NamedConstant { name, .. } in weight.constants() {
                if *owners.entry(name.clone()).or_insert(levels.clone()) != levels {
                    spoiled.insert(name.clone());
                }
            }
            let known = found.weights.entry(levels.clone());
            if !is_same(known.or_insert(weight.clone()), &weight) {
                spoiled.insert(levels);
            }
        }
        found.weights.retain(|_, weight| {
            let mut constants = weight.constants();
            constants.all(|constant| !spoiled.contains(&constant.name))
        });
        found
    }

    fn is_view(&self, node: &Node) -> bool {
        node.is_any(&VIEWS) && (node.output(0)).is_some_and(|name| self.views.contains_key(name))
    }

    /// Returns the constant behind a view, and any other name as it is.
    fn origin<'a>(&'a self, name: &'a str) -> &'a str {
        self.views.get(name).map_or(name, |view| &view.name)
    }

    /// Returns the weight that a node reads, if it is one of the two operators in a form that we
    /// know.
    fn weight_of(&self, node: &Node, constants: &HashMap<String, Tensor>) -> Option<PackedWeight> {
        let constant = |index: usize| {
            let name = self.origin(node.input(index)?);
            Some(NamedConstant {
                name: name.into(),
                tensor: constants.get(name)?.clone(),
            })
        };
        let position = levels_input(node)?;
        let levels = constant(position)?;
        node.input(1 - position).and(node.output(0))?;
        let layout = if node.is(MATMUL_NBITS) {
            let is_plain = node.input(GROUP_INDICES).is_none() && !node.flag("weight_prepacked");
            Layout::of(node).filter(|_| is_plain && levels.tensor.dtype() == DType::UInt8)?
        } else {
            let table = self.views.get(&node.inputs[position]).unwrap_or(&levels);
            Layout::of_table(node, table.tensor.dtype(), table.tensor.shape())?
        };
        let weight = PackedWeight {
            layout,
            levels,
            scales: constant(SCALES)?,
            zero_points: match node.input(ZERO_POINTS) {
                Some(_) => Some(constant(ZERO_POINTS)?),
                None => None,
            },
        };
        weight.is_consistent().then_some(weight)
    }

    /// Puts what `spell` returns in the place of each reader of a weight, in subgraphs too. Returns
    /// each replaced node with the nodes that stand for it, which have fresh names.
    pub fn replace(
        &self,
        graph: &mut Graph,
        names: &mut Names,
        spell: impl Fn(&Node, &PackedWeight, &mut Names) -> Vec<Node>,
    ) -> Vec<(Node, Vec<String>)> {
        let constants: HashSet<&str> = (self.weights.values())
            .flat_map(PackedWeight::constants)
            .map(|constant| constant.name.as_str())
            .collect();
        let mut replaced = Vec::new();
        replace_nodes(graph, &mut |node| {
            let mut nodes = if self.is_view(node) && constants.contains(node.input(0)?) {
                // Nothing reads the view any more. This keeps its place until it is pruned.
                vec![Node::new("Identity", &[node.input(0)?], &[node.output(0)?])]
            } else {
                let levels = self.origin(node.input(levels_input(node)?)?);
                spell(node, self.weights.get(levels)?, names)
            };
            let stem = if node.name.is_empty() {
                &node.outputs[0]
            } else {
                &node.name
            };
            for new in &mut nodes {
                new.name = names.fresh(&format!("{stem}/{}", new.op_type));
            }
            let new_names = nodes.iter().map(|new| new.name.clone()).collect();
            replaced.push((node.clone(), new_names));
            Some(nodes)
        });
        replaced
    }
}

/// Returns the name of the constant that a Reshape reads, with the result as its value. For a Cast
/// that keeps every value, it returns the constant as it is.
fn view_of(node: &Node, constants: &HashMap<String, Tensor>) -> Option<NamedConstant> {
    if node.is("Cast") {
        let name = node.input(0)?;
        let tensor = constants.get(name)?;
        let widens =
            tensor.dtype() == DType::Float16 && DType::from_onnx(node.int("to")?) == DType::Float32;
        return widens.then(|| NamedConstant {
            name: name.into(),
            tensor: tensor.clone(),
        });
    }
    let mut facts = Facts::default();
    for name in &node.inputs {
        facts.insert(name, Fact::constant(constants.get(name)?.clone()));
    }
    Some(NamedConstant {
        tensor: facts.outputs_of(node).ok()?.pop()?.value?,
        name: node.inputs[0].clone(),
    })
}

/// Returns the position of the input that holds the levels, if the node is one of the operators.
fn levels_input(node: &Node) -> Option<usize> {
    if node.is(MATMUL_NBITS) {
        Some(1)
    } else {
        node.is(GATHER_BLOCK_QUANTIZED).then_some(0)
    }
}

/// Whether two readers see the same constants in the same layout.
fn is_same(first: &PackedWeight, second: &PackedWeight) -> bool {
    let names = |weight: &PackedWeight| -> Vec<String> {
        let constants = weight.constants();
        constants.map(|constant| constant.name.clone()).collect()
    };
    first.layout == second.layout && names(first) == names(second)
}

/// Returns the MatMul and any Add that compute a MatMulNBits from its weight as a float matrix.
pub fn product(node: &Node, matrix: &str, names: &mut Names) -> Vec<Node> {
    let data = &node.inputs[0];
    let output = &node.outputs[0];
    let Some(bias) = node.input(BIAS) else {
        return vec![Node::new("MatMul", &[data, matrix], &[output])];
    };
    let product = names.fresh(&format!("{output}_product"));
    vec![
        Node::new("MatMul", &[data, matrix], &[&product]),
        Node::new("Add", &[&product, bias], &[output]),
    ]
}

/// Returns the node that transposes a matrix, and the name of its result.
pub fn transposed(matrix: &str, names: &mut Names) -> (Node, String) {
    let result = names.fresh(&format!("{matrix}_transposed"));
    let node = Node::new("Transpose", &[matrix], &[&result]).with("perm", vec![1_i64, 0]);
    (node, result)
}

/// Puts what `replacement` returns in the place of a node, in subgraphs too. A node for which it
/// returns `None` stays.
pub fn replace_nodes(graph: &mut Graph, replacement: &mut impl FnMut(&Node) -> Option<Vec<Node>>) {
    for mut node in std::mem::take(&mut graph.nodes) {
        for inner in node.subgraphs_mut() {
            replace_nodes(inner, replacement);
        }
        match replacement(&node) {
            Some(nodes) => graph.nodes.extend(nodes),
            None => graph.nodes.push(node),
        }
    }
}
