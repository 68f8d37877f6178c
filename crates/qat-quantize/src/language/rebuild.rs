//! Puts a decoder's changed matrices and constants into a graph: into the working graph to measure
//! it, and into the user's graph to write it.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_graph::{DType, Graph, Model, Names, Node, Tensor};
use qat_passes::normalize::FloatTypes;
use qat_passes::packed::{GATHER_BLOCK_QUANTIZED, MATMUL_NBITS};

use super::decoder::{Decoder, Site};
use super::rounded::Packed;

/// One place where a matrix is applied.
pub struct Application {
    pub matrix: usize,
    /// Whether it takes rows, and does not multiply.
    pub is_lookup: bool,
    /// The name of the value that it is applied to.
    pub input: String,
    pub output: String,
}

/// The working graph with a placeholder for each matrix, and the logits as its only output.
pub struct Hollow {
    pub graph: Graph,
    /// The matrix that each placeholder stands for, by name.
    pub matrices: HashMap<String, usize>,
    pub applications: Vec<Application>,
}

/// How a matrix goes into a graph.
enum Form<'p> {
    Float(Tensor),
    /// With the accuracy level of its products.
    Packed(&'p Packed, u8),
}

/// A graph in the making.
struct Rebuilder<'a, 'r> {
    decoder: &'r Decoder<'a>,
    /// The form of each matrix, or `None` if its sites stay as they are.
    forms: Vec<Option<Form<'r>>>,
    float_types: FloatTypes,
    graph: Graph,
    names: Names,
    /// The constants of each matrix that has been stored.
    stored: HashMap<usize, Vec<String>>,
    applications: Vec<Application>,
}

impl Decoder<'_> {
    pub fn hollow(&self) -> Hollow {
        let working = self.working.graph;
        let matrices = self.matrices.iter();
        let forms = matrices.map(|matrix| Some(Form::Float(matrix.placeholder())));
        let mut rebuilder = Rebuilder::new(self, working, forms.collect());
        for node in &working.nodes {
            rebuilder.add(node, self.id(node));
        }
        let mut graph = rebuilder.graph;
        graph.outputs = vec![self.working.facts[&self.logits].to_info(&self.logits)];
        graph.prune();
        let reads = graph.nodes.iter().flat_map(Node::reads);
        let read: HashSet<&str> = reads.chain(self.mask.as_deref()).collect();
        graph
            .inputs
            .retain(|info| read.contains(info.name.as_str()));
        let stored = rebuilder.stored.into_iter();
        Hollow {
            graph,
            matrices: stored.map(|(at, names)| (names[0].clone(), at)).collect(),
            applications: rebuilder.applications,
        }
    }

    /// Returns the user's model with each matrix packed as given and at this accuracy level, or
    /// else in float.
    pub fn written(&self, source: &Model, packed: &[Option<(&Packed, u8)>]) -> Result<Model> {
        let mut forms = Vec::new();
        for (position, (matrix, packed)) in self.matrices.iter().zip(packed).enumerate() {
            let is_alone = self.sites_of(position).all(|site| site.matrices.len() == 1);
            forms.push(match packed {
                &Some((packed, level)) => Some(Form::Packed(packed, level)),
                None if matrix.is_untouched() && is_alone => None,
                None => Some(Form::Float(matrix.load()?)),
            });
        }
        let mut rebuilder = Rebuilder::new(self, &source.graph, forms);
        for node in &source.graph.nodes {
            rebuilder.add(node, node.output(0).unwrap_or_default());
        }
        let mut model = Model {
            graph: rebuilder.graph,
            ..source.clone()
        };
        model.graph.prune();
        model.graph.drop_stale_declarations(&source.graph);
        model.import_opset("com.microsoft", 1);
        Ok(model)
    }
}

impl<'a, 'r> Rebuilder<'a, 'r> {
    fn new(decoder: &'r Decoder<'a>, original: &Graph, forms: Vec<Option<Form<'r>>>) -> Self {
        Self {
            decoder,
            forms,
            float_types: FloatTypes::of(original),
            graph: Graph {
                nodes: Vec::new(),
                ..original.clone()
            },
            names: Names::of(original),
            stored: HashMap::new(),
            applications: Vec::new(),
        }
    }

    /// Copies the node that the decoder knows by this name, with its changes.
    fn add(&mut self, old: &Node, id: &str) {
        let mut node = old.clone();
        for (index, name) in old.inputs.iter().enumerate() {
            if let Some(value) = self.decoder.constants.get(&(id, index)) {
                let value = value.cast(self.float_types.get(name));
                node.inputs[index] = self.store(&format!("{name}_rotated"), value);
            }
        }
        match self.decoder.sites.get(id) {
            Some(site) if self.forms[site.matrices[0]].is_some() => self.add_site(site, &node),
            _ => self.graph.nodes.push(node),
        }
    }

    /// Adds the nodes that apply each matrix of a site, and then any bias.
    fn add_site(&mut self, site: &Site, old: &Node) {
        let result = &old.outputs[0];
        let float_type = self.float_types.get(result);
        let mut input = old.inputs[usize::from(site.is_lookup())].clone();
        let mut terms = Vec::from_iter(self.centre_term(site, &input, float_type));
        terms.extend(old.input(2).map(str::to_owned));
        // The float model's own matrix is the one that is looked up, or multiplied by last.
        let last = site.matrices.len() - 1;
        let own = if site.is_lookup() { 0 } else { last };
        for (step, &matrix) in site.matrices.iter().enumerate() {
            let application = Application {
                matrix,
                is_lookup: site.is_lookup() && step == 0,
                input,
                output: if step == last && terms.is_empty() {
                    result.clone()
                } else {
                    self.names.fresh(&format!("{result}_product"))
                },
            };
            let mut node = self.node_for(&application, float_type);
            node.name = if step == own && !old.name.is_empty() {
                old.name.clone()
            } else if step == own {
                result.clone()
            } else {
                self.names.fresh(&format!("{result}_basis"))
            };
            self.graph.nodes.push(node);
            input = application.output.clone();
            self.applications.push(application);
        }
        if let Some((last, earlier)) = terms.split_last() {
            for term in earlier {
                input = self.push("Add", &[&input, term]);
            }
            let add = Node::new("Add", &[&input, last], &[result]);
            self.graph.nodes.push(add);
        }
    }

    /// Returns what a site's result lacks for this input, if its matrix has been centred.
    fn centre_term(&mut self, site: &Site, input: &str, float_type: DType) -> Option<String> {
        let centre = site.centre.as_ref()?.cast(float_type);
        let stem = format!("{}_centre", self.decoder.matrices[site.matrices[0]].name);
        if site.is_lookup() {
            return Some(self.store(&stem, centre));
        }
        let column = self.store(&stem, centre.reshaped(&[centre.len(), 1]));
        Some(self.push("MatMul", &[input, &column]))
    }

    /// Returns the node that applies a matrix, and adds any that it needs before it.
    fn node_for(&mut self, application: &Application, float_type: DType) -> Node {
        let Application { input, output, .. } = application;
        let constants = self.constants_of(application.matrix, float_type);
        let constants: Vec<&str> = constants.iter().map(String::as_str).collect();
        let Some(Form::Packed(packed, accuracy_level)) = self.forms[application.matrix] else {
            if application.is_lookup {
                return Node::new("Gather", &[constants[0], input], &[output]);
            }
            let transposed = self.push("Transpose", &constants[..1]);
            return Node::new("MatMul", &[input, &transposed], &[output]);
        };

        let layout = packed.layout;
        let node = if application.is_lookup {
            let row_bytes = packed.levels.len() / layout.columns;
            let shape = Tensor::vector(&[layout.columns as i64, row_bytes as i64]);
            let shape = self.store(&format!("{}_shape", constants[0]), shape);
            let rows = self.push("Reshape", &[constants[0], &shape]);
            let inputs = [&[&rows, input.as_str()], &constants[1..]].concat();
            Node::new(GATHER_BLOCK_QUANTIZED, &inputs, &[output])
                .with("gather_axis", 0)
                .with("quantize_axis", 1)
        } else {
            let inputs = [&[input.as_str()], &constants[..]].concat();
            Node::new(MATMUL_NBITS, &inputs, &[output])
                .with("K", layout.depth)
                .with("N", layout.columns)
                .with("accuracy_level", i64::from(accuracy_level))
        };
        node.with("bits", layout.bits)
            .with("block_size", layout.block_size)
    }

    /// Returns the names of a matrix's constants, and stores those on the first request. A packed
    /// one has levels, scales and perhaps zero points.
    fn constants_of(&mut self, matrix: usize, float_type: DType) -> Vec<String> {
        if let Some(names) = self.stored.get(&matrix) {
            return names.clone();
        }
        let stem = &self.decoder.matrices[matrix].name;
        let mut names = Vec::new();
        match &self.forms[matrix] {
            None => {}
            Some(Form::Float(values)) => {
                let values = values.cast(float_type);
                names.push(self.store(&format!("{stem}_rotated"), values));
            }
            &Some(Form::Packed(packed, _)) => {
                let bits = packed.layout.bits;
                names.push(self.store(&format!("{stem}_Q{bits}"), packed.levels.clone()));
                let mut scales = self.store(&format!("{stem}_scales"), packed.scales.clone());
                if packed.scales.dtype() != float_type {
                    // onnxruntime folds this as it loads the model.
                    let cast = self.names.fresh(&format!("{scales}_{float_type}"));
                    let node = Node::new("Cast", &[&scales], &[&cast]);
                    self.graph.nodes.push(node.with("to", float_type.to_onnx()));
                    scales = cast;
                }
                names.push(scales);
                if let Some(zero_points) = &packed.zero_points {
                    names.push(self.store(&format!("{stem}_zero_points"), zero_points.clone()));
                }
            }
        }
        self.stored.insert(matrix, names.clone());
        names
    }

    /// Stores a constant under a fresh name that starts with `stem`, and returns that name.
    fn store(&mut self, stem: &str, tensor: Tensor) -> String {
        let name = self.names.fresh(stem);
        self.graph.set_constant(&name, tensor);
        name
    }

    /// Adds a node, and returns its output.
    fn push(&mut self, operator: &str, inputs: &[&str]) -> String {
        let output = self.names.fresh(&format!("{}_{operator}", inputs[0]));
        let node = Node::new(operator, inputs, &[&output]);
        self.graph.nodes.push(node);
        output
    }
}
