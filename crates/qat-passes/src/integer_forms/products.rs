//! MatMulInteger and ConvInteger. A Cast turns their sums into floats, which a Mul or two then scale.

use std::collections::{HashMap, HashSet};

use qat_graph::{DType, Graph, Node, Tensor, UseDef};

use super::writer::{Operand, Writer, in_place_of};

/// The operators.
pub const KINDS: [&str; 2] = ["MatMulInteger", "ConvInteger"];

/// The scale of levels for which the model shows none. It gives a weight a usual size, on which the
/// learning rates rely.
const STAND_IN_SCALE: f32 = 1.0 / 1024.0;

/// The products of one graph that can be lowered.
pub struct Products {
    /// Each product, by the output of the last node that belongs to it.
    by_result: HashMap<String, Product>,
    /// The outputs of their other nodes.
    inner: HashSet<String>,
}

/// A product of integers, with the two scales that its result is multiplied by if it has those.
struct Product {
    node: Node,
    scales: Option<[Factor; 2]>,
}

/// A scale, and the Mul that reads it.
struct Factor {
    name: String,
    reader: Node,
}

impl Factor {
    fn of(reader: &Node, name: &str) -> Self {
        Self {
            name: name.into(),
            reader: reader.clone(),
        }
    }
}

impl Products {
    /// Finds the products whose sums nothing reads but a Cast to floats.
    pub fn find(graph: &Graph, writer: &Writer) -> Self {
        let search = Search {
            use_def: UseDef::new(graph),
            read_counts: graph.read_counts(),
            writer,
        };
        let mut found = Self {
            by_result: HashMap::new(),
            inner: HashSet::new(),
        };
        for node in graph.nodes.iter().filter(|node| node.is_any(&KINDS)) {
            if let Some((product, mut parts)) = search.product(node)
                && let Some(last) = parts.pop()
            {
                found.by_result.insert(last.outputs[0].clone(), product);
                let outputs = parts.iter().map(|part| part.outputs[0].clone());
                found.inner.extend(outputs);
            }
        }
        found
    }

    /// Writes what takes the place of a node, and returns whether it is part of a product.
    pub fn replace(&self, node: &Node, w: &mut Writer) -> bool {
        let Some(output) = node.output(0) else {
            return false;
        };
        match self.by_result.get(output) {
            Some(Product {
                node,
                scales: Some(scales),
            }) => write_scaled(w, node, scales, output),
            Some(Product { node, scales: None }) => write_unscaled(w, node, output),
            None => return self.inner.contains(output),
        }
        true
    }
}

/// Looks for the nodes that follow a product.
struct Search<'a> {
    use_def: UseDef<'a>,
    read_counts: HashMap<&'a str, usize>,
    writer: &'a Writer,
}

impl<'a> Search<'a> {
    /// Returns a product with the nodes that make it up. The last of those gives its result.
    fn product(&self, node: &'a Node) -> Option<(Product, Vec<&'a Node>)> {
        node.input(0).and(node.input(1))?;
        let (cast, _) = self.only_reader(node, "Cast")?;
        if !DType::from_onnx(cast.int("to")?).is_float() {
            return None;
        }
        let mut parts = vec![node, cast];
        let scaled = self
            .scales(cast)
            .filter(|(scales, _)| self.fit(node, scales));
        let scales = match scaled {
            Some((scales, multiplications)) => {
                parts.extend(multiplications);
                Some(scales)
            }
            None if [2, 3].iter().all(|&at| self.is_single(node.input(at))) => None,
            None => return None,
        };
        let node = node.clone();
        Some((Product { node, scales }, parts))
    }

    /// Returns the only reader of a node's output if it is of this kind, with the position at which
    /// it reads that.
    fn only_reader(&self, node: &Node, kind: &str) -> Option<(&'a Node, usize)> {
        let output = node.output(0)?;
        let &(reader, index) = self.use_def.readers(output).first()?;
        let is_only = self.read_counts.get(output) == Some(&1);
        (is_only && reader.is(kind) && reader.output(0).is_some()).then_some((reader, index))
    }

    /// Returns the Mul that alone reads a node's output, with its other factor.
    fn multiplication(&self, node: &Node) -> Option<(&'a Node, &'a str)> {
        let (mul, index) = self.only_reader(node, "Mul")?;
        Some((mul, mul.input(usize::from(index == 0))?))
    }

    /// Returns the two scales after a Cast, which are applied at once or in turn, and the nodes that
    /// do nothing but that.
    fn scales(&self, cast: &Node) -> Option<([Factor; 2], Vec<&'a Node>)> {
        let (first, factor) = self.multiplication(cast)?;
        if let Some(both) = self.use_def.producer(factor).filter(|node| node.is("Mul")) {
            let scales = [both.input(0)?, both.input(1)?].map(|name| Factor::of(both, name));
            let is_own = self.only_reader(both, "Mul").is_some();
            let nodes = is_own.then_some(both).into_iter().chain([first]);
            return Some((scales, nodes.collect()));
        }
        let (second, other) = self.multiplication(first)?;
        let scales = [Factor::of(first, factor), Factor::of(second, other)];
        Some((scales, vec![first, second]))
    }

    /// Whether two factors can be the scales of a product's operands: one is a single number, and the
    /// other is too, or has one for each output channel.
    fn fit(&self, product: &Node, scales: &[Factor; 2]) -> bool {
        let weight = self.writer.constants.get(&product.inputs[1]);
        let axes_after_channels = match weight {
            Some(weight) if product.is("ConvInteger") => weight.shape().len().saturating_sub(2),
            _ => 0,
        };
        let is_per_channel = |name: &str| {
            let stored = self.writer.constants.get(name).zip(weight);
            stored.is_some_and(|(scale, weight)| {
                let channels = match product.is("ConvInteger") {
                    true => weight.shape().first(),
                    false => weight.shape().last(),
                };
                let along = scale.shape().iter().rev().nth(axes_after_channels);
                along == Some(&scale.len()) && along == channels
            })
        };
        let [first, second] = scales.each_ref().map(|scale| scale.name.as_str());
        let fits_in_order = |of_data, of_weight| {
            let has_one = self.is_single(Some(of_weight)) && self.is_single(product.input(3));
            self.is_single(Some(of_data)) && (has_one || is_per_channel(of_weight))
        };
        let is_positive = |name: &str| {
            let stored = self.writer.constants.get(name);
            stored.is_none_or(|scale| scale.to_f32().iter().all(|&value| value > 0.0))
        };
        self.is_single(product.input(2))
            && is_positive(first)
            && is_positive(second)
            && (fits_in_order(first, second) || fits_in_order(second, first))
    }

    /// Whether a scale or a zero point is known to be one number. One that is left out is.
    fn is_single(&self, name: Option<&str>) -> bool {
        let Some(name) = name else { return true };
        let stored = self.writer.constants.get(name);
        self.writer.measured.contains_key(name) || stored.is_some_and(|stored| stored.len() == 1)
    }
}

/// Returns the float operator of a product, and the axis of its weight's output channels.
fn float_form(product: &Node) -> (&'static str, i64) {
    if product.is("ConvInteger") {
        ("Conv", 0)
    } else {
        ("MatMul", -1)
    }
}

/// Writes a product's operands with these scales, and returns its float layer without outputs.
fn float_layer(w: &mut Writer, product: &Node, scales: [&str; 2]) -> Node {
    let (kind, axis) = float_form(product);
    let [data, weight] = [0, 1].map(|index| Operand {
        levels: &product.inputs[index],
        scale: scales[index],
        zero_point: product.input(index + 2),
    });
    let data = w.real(data);
    let weight = w.weight(product, weight, axis);
    Node {
        outputs: Vec::new(),
        ..in_place_of(product, kind, &[&data, &weight])
    }
}

/// Defines `output` as a product times its two scales.
fn write_scaled(w: &mut Writer, product: &Node, [first, second]: &[Factor; 2], output: &str) {
    let belongs = |scale: &Factor, operand: usize| {
        w.scale_of(&product.inputs[operand]) == Some(scale.name.as_str())
    };
    let is_vector = |scale: &Factor| {
        w.constants
            .get(&scale.name)
            .is_some_and(|own| own.len() > 1)
    };
    let is_reversed =
        is_vector(first) || !is_vector(second) && (belongs(second, 0) || belongs(first, 1));
    let ordered = if is_reversed {
        [second, first]
    } else {
        [first, second]
    };
    let [of_data, of_weight] = ordered.map(|scale| w.as_vector(&scale.reader, &scale.name));
    let mut layer = float_layer(w, product, [&of_data, &of_weight]);
    layer.outputs.push(output.into());
    w.b.push(layer);
}

/// Defines `output` as the sums of a product, in floats. The operands get scales all the same, which
/// are divided out again. That use also keeps them from being learned.
fn write_unscaled(w: &mut Writer, product: &Node, output: &str) {
    let scales = [0, 1].map(|index| {
        let levels = &product.inputs[index];
        let own = w.scale_of(levels).filter(|scale| !scale.is_empty());
        own.map(str::to_owned).unwrap_or_else(|| {
            let stand_in = Tensor::scalar(STAND_IN_SCALE);
            w.constants.add(&w.b, &format!("{levels}_scale"), stand_in)
        })
    });
    let mut layer = float_layer(w, product, [&scales[0], &scales[1]]);
    let real = w.b.fresh(&format!("{output}_real"));
    layer.outputs.push(real.clone());
    w.b.push(layer);
    let divisor = w.b.mul(&scales[0], &scales[1]);
    w.b.define(output, &w.b.div(&real, &divisor));
}
