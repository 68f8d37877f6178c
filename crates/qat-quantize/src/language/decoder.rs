//! Finds the weight matrices of a causal language model, and the nodes that read them.

use std::collections::HashMap;

use anyhow::Result;
use indexmap::IndexMap;
use qat_graph::{Node, Tensor, UseDef};
use qat_passes::analysis::{AnalyzedModel, WorkingGraph};
use qat_passes::graph_analysis::holds_layers;
use qat_passes::graph_analysis::{GraphAnalysis, OutputKind};
use qat_targets::layers::{is_layer, is_unscaled};

use super::matrix::Matrix;

/// A causal language model, with the changes that have been decided for it.
///
/// It names a node by what the user's model calls that node's first output.
pub struct Decoder<'a> {
    /// The user's graph.
    pub source: UseDef<'a>,
    pub working: WorkingGraph<'a>,
    pub analysis: GraphAnalysis<'a>,
    /// The name of the logits in the working graph.
    pub logits: String,
    /// The input that tells tokens from padding, if there is one.
    pub mask: Option<String>,
    /// The number of tokens that it knows.
    pub vocabulary: usize,
    /// The length of the vector that stands for a token.
    pub width: usize,
    pub matrices: Vec<Matrix>,
    /// The nodes that read those, in the order in which they run.
    pub sites: IndexMap<&'a str, Site<'a>>,
    /// The new value of some small constants, by their reader and their position among its inputs.
    pub constants: HashMap<(&'a str, usize), Tensor>,
}

/// A MatMul, Gemm or Gather that applies a matrix to the data.
pub struct Site<'a> {
    /// The node in the working graph.
    pub node: &'a Node,
    /// The matrices that it comes to apply, one after the other. It starts with one.
    pub matrices: Vec<usize>,
    /// What each row of the float model's matrix has lost, and the site must make up for.
    pub centre: Option<Tensor>,
}

impl Site<'_> {
    /// Whether it takes rows of its first matrix. It multiplies by all others.
    pub fn is_lookup(&self) -> bool {
        self.node.is("Gather")
    }
}

impl<'a> Decoder<'a> {
    /// Returns the model as a decoder, unless it is none, or has layers of other kinds than plain
    /// matrix products in its main graph. The model has no functions.
    pub fn of(model: &'a AnalyzedModel) -> Result<Option<Self>> {
        if model.source().graph.nodes.iter().any(holds_layers) {
            return Ok(None);
        }
        let working = model.working()?;
        let analysis = working.graph_analysis();
        let mut results = working.results()?.into_iter();
        let Some((logits, profile)) = results.find(|(name, profile)| {
            profile.meaning == OutputKind::Classes && analysis.predicts_next_token(name)
        }) else {
            return Ok(None);
        };
        // A float16 model's outputs are cast at the very end.
        let (logits, _) = analysis.use_def.trace_back(&logits, |node| node.is("Cast"));
        let logits = logits.to_owned();
        let mut decoder = Self {
            vocabulary: working.facts[&logits].shape[2].known().unwrap_or(0),
            width: 0,
            source: UseDef::new(&model.source().graph),
            working,
            analysis,
            logits,
            mask: profile.mask,
            matrices: Vec::new(),
            sites: IndexMap::new(),
            constants: HashMap::new(),
        };
        Ok(decoder.find_sites().map(|()| decoder))
    }

    fn find_sites(&mut self) -> Option<()> {
        let mut found = Vec::new();
        for node in &self.working.graph.nodes {
            if let Some(matrix) = self.matrix_of(node) {
                found.push((node, matrix));
            } else if is_layer(node) && self.weight(node, 1).is_some() {
                return None;
            }
        }
        let is_token_table =
            |(node, matrix): &&(&Node, Matrix)| node.is("Gather") && matrix.rows == self.vocabulary;
        self.width = found.iter().find(is_token_table)?.1.columns;
        // Other tables hold such things as the angles of a rotary embedding.
        found.retain(|(node, matrix)| !node.is("Gather") || matrix.columns == self.width);

        for (node, matrix) in found {
            // Exporters often write a tied table twice.
            let may_be_tied = matrix.rows == self.vocabulary;
            let is_same = |known: &Matrix| {
                (may_be_tied || known.name == matrix.name) && known.has_values_of(&matrix)
            };
            let position = self.matrices.iter().position(is_same).unwrap_or_else(|| {
                self.matrices.push(matrix);
                self.matrices.len() - 1
            });
            let site = Site {
                node,
                matrices: vec![position],
                centre: None,
            };
            self.sites.insert(self.id(node), site);
        }
        Some(())
    }

    /// Returns the matrix that a node applies to the data, if it is a site.
    fn matrix_of(&self, node: &'a Node) -> Option<Matrix> {
        let is_lookup = node.is("Gather") && node.int("axis").unwrap_or(0) == 0;
        let is_product =
            node.is_any(&["MatMul", "Gemm"]) && is_unscaled(node) && !node.flag("transA");
        if !is_lookup && !is_product {
            return None;
        }
        (!self.id(node).is_empty()).then_some(())?;
        let (name, values, mut is_transposed) = self.weight(node, usize::from(is_product))?;
        is_transposed ^= is_product && !node.flag("transB");
        let is_matrix = values.shape().len() == 2 && !values.is_empty();
        let reads_data = self.weight(node, usize::from(is_lookup)).is_none()
            && self.constant(node, usize::from(is_lookup)).is_none();
        (is_matrix && reads_data).then(|| Matrix::new(name, values.clone(), is_transposed))
    }

    /// Returns the name and the values of the stored floats that a node reads at this position, and
    /// whether they are transposed on the way.
    fn weight(&self, node: &'a Node, index: usize) -> Option<(&'a str, &'a Tensor, bool)> {
        let passes = |node: &Node| node.is_any(&["Transpose", "Identity", "Cast"]);
        let (name, path) = self.use_def().trace_back(node.input(index)?, passes);
        let values = self.working.graph.constant(name)?;
        let swaps = |node: &&&Node| node.is("Transpose") && node.ints("perm") != Some(&[0, 1]);
        let is_transposed = path.iter().filter(swaps).count() % 2 == 1;
        let is_float = values.dtype().is_float();
        is_float.then_some((name, values, is_transposed))
    }

    pub fn use_def(&self) -> &UseDef<'a> {
        &self.analysis.use_def
    }

    /// Returns the name by which a node of the working graph goes here. It is empty for a node that
    /// the user's graph lacks, which therefore cannot be changed.
    pub fn id(&self, node: &'a Node) -> &'a str {
        let id = self.working.source_name(&node.outputs[0]);
        let original = self.source.producer(id);
        let is_alike = original.is_some_and(|original| original.op_type == node.op_type);
        if is_alike { id } else { "" }
    }

    /// Returns the site that a node is, if it is one.
    pub fn site(&self, node: &'a Node) -> Option<&Site<'a>> {
        self.sites.get(self.id(node))
    }

    /// Returns the present value of a node's input, if that is a small constant which can be
    /// changed.
    pub fn constant(&self, node: &'a Node, index: usize) -> Option<&Tensor> {
        (!self.id(node).is_empty()).then_some(())?;
        let changed = self.constants.get(&(self.id(node), index));
        changed.or_else(|| self.working.facts.value(node.input(index)?))
    }

    /// Gives a node another constant to read at this position.
    pub fn set_constant(&mut self, node: &'a Node, index: usize, value: Tensor) {
        self.constants.insert((self.id(node), index), value);
    }

    /// Returns the node that reads a value, if nothing else needs its elements.
    pub fn only_reader(&self, name: &str) -> Option<&'a Node> {
        let readers = self.use_def().readers(name).iter();
        let mut readers = readers.filter(|(node, _)| !node.is("Shape"));
        let &(first, _) = readers.next()?;
        let is_output = self.working.graph.output_names().contains(&name);
        (readers.next().is_none() && !is_output).then_some(first)
    }

    /// Returns the matrix of a product that no other site shares.
    pub fn own_matrix(&self, node: &'a Node) -> Option<usize> {
        let site = self.site(node).filter(|site| !site.is_lookup())?;
        let &[matrix] = &site.matrices[..] else {
            return None;
        };
        (self.sites_of(matrix).count() == 1).then_some(matrix)
    }

    /// Lists the sites that apply a matrix.
    pub fn sites_of(&self, matrix: usize) -> impl Iterator<Item = &Site<'a>> {
        let sites = self.sites.values();
        sites.filter(move |site| site.matrices.contains(&matrix))
    }
}
