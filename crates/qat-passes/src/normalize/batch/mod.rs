//! Lets a model that was exported at one batch size take any.
//!
//! The graph is followed at its own batch size and at a multiple of it. The axis that grows is where the samples
//! are. Sizes that should have grown are rewritten, and any node that might mix samples stops the attempt,
//! unless the model takes one sample and the node can run on a stack of them.

mod stacked;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use qat_graph::operators::{self, Role};
use qat_graph::{Builder, Extent, Fact, Facts, Graph, Node, Site, Tensor};

use super::probe;
use crate::rewrite::with_nodes;

/// A prime, so that the grown size is unlikely to fit by chance.
const GROWTH: usize = 7;

/// Returns the graph as it was, with the reason, if its batch size must stay.
pub fn free(graph: &Graph) -> (Graph, Option<String>) {
    let leading: Option<Vec<&Extent>> = graph.inputs.iter().map(|info| info.shape.as_ref()?.first()).collect();
    let Some([first, others @ ..]) = leading.as_deref() else { return (graph.clone(), None) };
    let batch = first.size().unwrap_or(1);
    let probe = || probe::SIZES.into_iter().find_map(|size| Some((size, probe::facts(graph, Some(batch), size)?)));
    let agree = others.iter().all(|other| other.size() == first.size());
    let Some((size, base)) = agree.then(probe).flatten() else { return (graph.clone(), None) };

    // Declaring the batch axis dynamic after the export leaves the 1 in the graph.
    let grows = |facts: Facts| graph.output_names().iter().any(|name| facts[name].shape.first() != Some(&Some(1)));
    let as_declared = first.size().is_none().then(|| probe::facts(graph, Some(GROWTH), size)).flatten();
    // A graph that takes a longer first axis as it is may work along it on purpose.
    let takes_one_sample = batch == 1 && as_declared.is_none();
    if as_declared.is_some_and(grows) {
        return (graph.clone(), None);
    }
    let fixed = if takes_one_sample { &with_batch_size(graph.clone(), &Extent::Fixed(1)) } else { graph };
    match Rewriter::run(fixed, batch, size, &base) {
        Ok(freed) => (freed, None),
        Err(_) if first.size().is_none() => (graph.clone(), None),
        Err(reason) => {
            let effect = if batch == 1 {
                "batches run one sample at a time, which is slower"
            } else {
                "every batch must have that size"
            };
            (graph.clone(), Some(format!("the model is tied to batch size {batch} ({reason:#}), so {effect}")))
        }
    }
}

fn with_batch_size(mut graph: Graph, size: &Extent) -> Graph {
    let shapes = graph.inputs.iter_mut().chain(&mut graph.outputs).flat_map(|info| &mut info.shape);
    shapes.flat_map(|shape| shape.first_mut()).for_each(|extent| extent.clone_from(size));
    graph
}

/// Where the samples are in a tensor: along `axis`, whose size is `outer` times the batch size times what is left.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    axis: usize,
    outer: usize,
}

impl Place {
    const FIRST: Self = Self { axis: 0, outer: 1 };
}

struct Rewriter<'a> {
    batch: usize,
    /// The facts at the model's batch size: as declared, and with made-up sizes for the other axes that vary.
    /// Then those at the larger batch size.
    declared: Facts,
    base: &'a Facts,
    grown: Facts,
    places: HashMap<String, Place>,
    /// The values that are computed from the samples, and not only from their number.
    from_data: HashSet<String>,
    b: Builder,
    graph: &'a Graph,
    nodes: Vec<Node>,
}

impl<'a> Rewriter<'a> {
    fn run(graph: &'a Graph, batch: usize, size: usize, base: &'a Facts) -> Result<Graph> {
        let inputs = || graph.inputs.iter().map(|info| info.name.clone());
        let mut rewriter = Self {
            batch,
            declared: Facts::of(graph)?,
            base,
            grown: probe::sources(graph, batch.checked_mul(GROWTH), size).context("its inputs have no shapes")?,
            places: inputs().map(|name| (name, Place::FIRST)).collect(),
            from_data: inputs().collect(),
            b: Builder::beside(graph),
            graph,
            nodes: Vec::new(),
        };
        for node in &graph.nodes {
            rewriter.b.enter(&node.outputs[0]);
            rewriter.add(node).with_context(|| node.describe())?;
        }
        for name in graph.output_names() {
            let is_first = rewriter.places.get(name) == Some(&Place::FIRST);
            ensure!(is_first && base[name].shape[0] == Some(batch), "the output '{name}' has no batch axis");
        }
        let mut freed = with_batch_size(with_nodes(graph, rewriter.nodes), &Extent::Named("batch".into()));
        freed.prune();
        Facts::of(&freed)?;
        Ok(freed)
    }

    fn add(&mut self, source: &Node) -> Result<()> {
        let reads_samples = source.inputs.iter().any(|name| self.places.contains_key(name));
        if self.takes_one_sample() && reads_samples && source.is_any(&["Shape", "Size"]) {
            self.write_sizes_of_one_sample(source);
            return self.keep_written();
        }
        let kept = self.nodes.len();
        let Err(reason) = self.add_in_place(source) else { return Ok(()) };
        self.nodes.truncate(kept);
        self.b.take_nodes();
        if !self.takes_one_sample() || self.write_stacked(source).and_then(|()| self.keep_written()).is_err() {
            return Err(reason);
        }
        for name in source.outputs.iter().filter(|name| !name.is_empty()) {
            self.places.insert(name.clone(), Place::FIRST);
            self.from_data.insert(name.clone());
        }
        Ok(())
    }

    /// Then whatever the graph computes belongs to one sample, and can be done for each.
    fn takes_one_sample(&self) -> bool {
        self.declared[&self.graph.inputs[0].name].shape[0] == Some(1)
    }

    fn keep_written(&mut self) -> Result<()> {
        for node in self.b.take_nodes() {
            self.grown.infer(&node).map_err(|_| anyhow!("its shapes fit one batch size only"))?;
            self.nodes.push(node);
        }
        Ok(())
    }

    /// Positions, masks and divisors that a model computes from sizes must stay those of one sample.
    fn write_sizes_of_one_sample(&self, source: &Node) {
        let (b, x, output) = (&self.b, source.inputs[0].as_str(), &source.outputs[0]);
        if let Some(sizes) = self.declared.value(output) {
            return b.define(output, &b.constant(sizes.clone()));
        }
        let shape = self.sizes_of_one_sample(x, 0..self.declared[x].rank());
        let result = if source.is("Size") {
            b.reduce("ReduceProd", &shape, &[], false)
        } else {
            let [start, end] = [("start", 0), ("end", i64::MAX)].map(|(name, all)| source.int(name).unwrap_or(all));
            b.op("Slice", &[&shape, &b.ints(&[start]), &b.ints(&[end])])
        };
        b.define(output, &result);
    }

    /// The sizes that these axes of a value have at batch 1.
    fn sizes_of_one_sample(&self, x: &str, axes: Range<usize>) -> String {
        let b = &self.b;
        let size = |axis: usize| match (self.declared[x].shape[axis], self.places.get(x)) {
            (Some(size), _) => b.indices([size]),
            (None, Some(place)) if place.axis == axis => b.div(&b.dim(x, axis as i64), &self.count()),
            (None, _) => b.dim(x, axis as i64),
        };
        let sizes: Vec<String> = axes.map(size).collect();
        if sizes.is_empty() { b.ints(&[]) } else { b.concat(&sizes.iter().map(String::as_str).collect::<Vec<_>>(), 0) }
    }

    /// The number of samples, as a vector of length 1.
    fn count(&self) -> String {
        self.b.dim(&self.graph.inputs[0].name, 0)
    }

    /// Adds a node that leaves the samples along the axis where they are.
    fn add_in_place(&mut self, source: &Node) -> Result<()> {
        let site = self.base.site(source);
        let reads_data =
            !source.is_any(&["Shape", "Size"]) && source.inputs.iter().any(|name| self.from_data.contains(name));
        let (mut node, mut expected) = (source.clone(), None);
        if let Some(place) = self.places.get(site.name(0)).copied().filter(|_| self.is_reshape(&site)) {
            expected = Some(self.rewrite_reshape(&mut node, place)?);
        } else if reads_data {
            self.rewrite_other(&mut node)?;
        }
        self.b.push(node);
        self.keep_written()?;

        let mut outers = source.inputs.iter().filter_map(|name| self.places.get(name)).map(|place| place.outer);
        let outer = outers.next().unwrap_or(1);
        ensure!(!reads_data || outers.all(|other| other == outer), "its inputs order their samples differently");
        for name in source.outputs.iter().filter(|name| !name.is_empty()) {
            let (before, after) = (self.base[name].sizes()?, self.grown[name].sizes()?);
            ensure!(before.len() == after.len(), "its rank depends on the batch size");
            let changed: Vec<usize> = (0..before.len()).filter(|&axis| before[axis] != after[axis]).collect();
            match changed[..] {
                [] if !reads_data => {}
                [axis] if after[axis] == before[axis] * GROWTH && expected.is_none_or(|place| place.axis == axis) => {
                    // Joining, repeating or resizing along their axis would reorder or blend the samples.
                    let keeps_length = |input: &String| {
                        self.places.get(input).is_none_or(|at| self.base[input].shape[at.axis] == Some(before[axis]))
                    };
                    ensure!(expected.is_some() || source.inputs.iter().all(keeps_length), "it may mix samples");
                    self.places.insert(name.clone(), expected.unwrap_or(Place { axis, outer }));
                }
                _ => bail!("it may mix samples"),
            }
            let is_late = self.places.get(name).is_some_and(|&place| place != Place::FIRST);
            ensure!(!is_late || self.graph.outputs.iter().all(|info| info.name != *name), "its samples are not first");
            if reads_data {
                self.from_data.insert(name.clone());
            }
        }
        ensure!(!reads_data || expected.is_some() || self.keeps_samples_apart(&site), "it may mix samples");
        Ok(())
    }

    /// Whether the node keeps all elements in their order. At batch 1 that includes picking sample 0.
    fn is_reshape(&self, site: &Site) -> bool {
        let is_identity = || {
            let (evaluate, output) = (operators::find(site.node)?.evaluate?, self.declared.get(site.node.output(0)?)?);
            let (shape, count) = (self.declared[site.name(0)].sizes().ok()?, output.count()?);
            (count == shape.iter().product() && site.present().skip(1).all(|fact| fact.value.is_some()))
                .then_some(())?;
            let positions = Fact::constant(Tensor::from_i64(&shape, (0..count as i64).collect()));
            let inputs = [Some(&positions)].into_iter().chain(site.inputs[1..].iter().copied()).collect();
            let picked = evaluate(&Site { node: site.node, inputs }, positions.dtype, &output.sizes().ok()?).ok()?;
            Some(picked.to_i64().iter().copied().eq(0..count as i64))
        };
        match operators::role(site.node) {
            Role::Reshape => site.node.outputs.len() == 1,
            _ => site.node.is_any(&["Gather", "GatherND", "Slice"]) && is_identity() == Some(true),
        }
    }

    /// The sizes in `shape`, with the one at `axis` in proportion to the batch.
    fn in_proportion(&self, shape: &str, rank: usize, axis: usize) -> String {
        let b = &self.b;
        let size = |at: usize| {
            let size = b.gather(shape, &b.indices([at]), 0);
            let grown = || b.div(&b.mul(&size, &self.count()), &b.indices([self.batch]));
            // A size of -1 stays.
            if at == axis { b.op("Max", &[&grown(), &b.ints(&[-1])]) } else { size.clone() }
        };
        let sizes: Vec<String> = (0..rank).map(size).collect();
        b.concat(&sizes.iter().map(String::as_str).collect::<Vec<_>>(), 0)
    }

    /// Makes a reshaping node carry the samples, and returns where they end up.
    fn rewrite_reshape(&mut self, node: &mut Node, from: Place) -> Result<Place> {
        let (input, output) = (self.base[&node.inputs[0]].sizes()?, self.base[&node.outputs[0]].sizes()?);
        let before = input[..from.axis].iter().product::<usize>() * from.outer;
        let place_at = |axis: usize| {
            let skipped: usize = output[..axis].iter().product();
            let outer = before.checked_div(skipped).filter(|&outer| outer > 0 && outer * skipped == before)?;
            (output[axis] % (outer * self.batch) == 0).then_some(Place { axis, outer })
        };
        let places: Vec<Place> = (0..output.len()).filter_map(place_at).collect();
        // A node that picks the one sample there is may pick in another order among several.
        let is_view = operators::role(node) == Role::Reshape;
        let unchanged = self.grown.outputs_of(node).ok().filter(|_| is_view).and_then(|facts| facts[0].sizes().ok());
        let grows_at = |place: &&Place| {
            let grown = (0..output.len()).map(|axis| output[axis] * if axis == place.axis { GROWTH } else { 1 });
            unchanged.as_ref().is_some_and(|unchanged| grown.eq(unchanged.iter().copied()))
        };
        // A literal shape is suspect even if it fits: `[1, -1]` would put all samples in one row.
        let is_literal = node.is("Reshape") && self.base.value(&node.inputs[1]) == self.grown.value(&node.inputs[1]);
        if let Some(place) = places.iter().find(grows_at).filter(|_| !is_literal) {
            return Ok(*place);
        }

        // An axis of their own is best. Else samples join the axes before them if those after them stay as they are.
        let own_axis = places.iter().find(|place| output[place.axis] == self.batch && place.outer == 1);
        let keeps_rest = places.iter().find(|place| output[place.axis + 1..] == input[from.axis + 1..]);
        // Layers compute along the last axis.
        let before_last = places.iter().rfind(|place| place.axis + 1 < output.len());
        let place = own_axis.or(keeps_rest).or(before_last).or(places.last()).context("it splits the batch")?;
        if grows_at(&place) {
            return Ok(*place);
        }
        let shape = match self.declared[&node.outputs[0]].sizes() {
            Ok(sizes) => self.b.indices(sizes),
            Err(_) if node.is("Reshape") => node.inputs[1].clone(),
            Err(unknown) => return Err(unknown),
        };
        let shape = self.in_proportion(&shape, output.len(), place.axis);
        *node =
            Node { name: node.name.clone(), ..Node::new("Reshape", &[&node.inputs[0], &shape], &[&node.outputs[0]]) };
        Ok(*place)
    }

    /// Repeats for each sample the constants that hold one sample's worth, such as a class token or an initial state.
    fn rewrite_other(&mut self, node: &mut Node) -> Result<()> {
        let Some(place) = node.inputs.iter().find_map(|name| self.places.get(name)).copied() else { return Ok(()) };
        let repeated = match node.op_type.as_str() {
            "Concat" => 0..node.inputs.len(),
            "LSTM" | "GRU" | "RNN" => 4..node.inputs.len().min(7),
            "Resize" => {
                if let Some(sizes) = node
                    .input(3)
                    .filter(|&sizes| self.base.value(sizes) == self.grown.value(sizes) && node.ints("axes").is_none())
                {
                    node.inputs[3] = self.in_proportion(sizes, self.base[&node.inputs[0]].rank(), place.axis);
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        let is_state = !node.is("Concat");
        for name in node.inputs.iter_mut().take(repeated.end).skip(repeated.start) {
            if let (false, Some(fact)) = (self.places.contains_key(name), self.base.get(name)) {
                let (b, axis) = (&self.b, place.axis.min(fact.rank().saturating_sub(1)));
                let is_zero = || fact.value.as_ref().is_some_and(|value| value.to_f32().iter().all(|&v| v == 0.0));
                if self.batch > 1 && (self.is_broadcast(name, axis) || is_state && is_zero()) {
                    ensure!(fact.shape.get(axis) == Some(&Some(self.batch)), "'{name}' does not fit the batch");
                    *name = b.gather(name, &b.ints(&[0]), axis as i64);
                } else {
                    ensure!(fact.shape.get(axis) == Some(&Some(1)), "'{name}' holds values for a whole batch");
                }
                *name =
                    b.op("Expand", &[name, &b.concat(&[&self.count(), &b.ints(&vec![1; fact.rank() - axis - 1])], 0)]);
            }
        }
        Ok(())
    }

    /// Whether the value is one row that an Expand repeats along this axis.
    fn is_broadcast(&self, name: &str, axis: usize) -> bool {
        self.nodes.iter().rfind(|node| node.is("Expand") && node.outputs[0] == name).is_some_and(|node| {
            let row = &self.grown[&node.inputs[0]].shape;
            (axis + row.len()).checked_sub(self.base[name].rank()).is_none_or(|at| row.get(at) == Some(&Some(1)))
        })
    }

    /// Shapes show most ways of mixing samples. These are the ways that they do not show.
    fn keeps_samples_apart(&self, site: &Site) -> bool {
        let node = site.node;
        let uses_count = |name: &String| {
            let differs = self.base.value(name).is_some() && self.base.value(name) != self.grown.value(name);
            differs && !self.places.contains_key(name) && !node.is_any(&["Expand", "Resize"])
        };
        if node.inputs.iter().any(uses_count) {
            return false;
        }
        // These pair each element of their indices with a place in their first input.
        if node.is_any(&["GatherElements", "ScatterElements"])
            && !node.inputs.iter().all(|x| self.places.contains_key(x))
        {
            return false;
        }
        let Some(Place { axis, .. }) = self.places.get(site.name(0)).copied() else { return true };
        let own_axis = |default| site.axis(default).ok();
        let listed = |index| {
            site.ints(index).ok().flatten().map(|axes| axes.iter().any(|&at| site.input(0).axis(at).ok() == Some(axis)))
        };
        match node.op_type.as_str() {
            "Softmax" | "LogSoftmax" | "LpNormalization" | "TopK" => own_axis(-1) != Some(axis),
            "Concat" | "Split" | "Gather" | "GatherElements" | "ScatterElements" => own_axis(0) != Some(axis),
            "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization" => own_axis(-1) > Some(axis),
            "CumSum" => listed(1) == Some(false),
            "Slice" => listed(3) == Some(false),
            "Trilu" => axis + 2 < site.input(0).rank(),
            "LSTM" | "GRU" | "RNN" => axis == usize::from(!node.flag("layout")),
            "GatherND" | "ScatterND" => false,
            "Transpose" | "Expand" | "MatMul" | "Gemm" | "QuantizeLinear" | "DequantizeLinear" => true,
            kind => kind.starts_with("Reduce") || operators::role(node) == Role::Elementwise || axis == 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, node, weights};

    /// Frees a graph whose input is `[1, 4, 6]`. Returns the notice, and the output's shape at batch 5.
    fn freed(nodes: &[Node]) -> (Option<String>, Option<Vec<usize>>) {
        let shapes: [(_, &[i64]); 6] = [
            ("flat", &[1, -1]),
            ("rows", &[4, 6]),
            ("heads", &[4, 2, 3]),
            ("back", &[4, 1, 6]),
            ("whole", &[1, 4, 6]),
            ("zero", &[0]),
        ];
        let mut constants = shapes.map(|(name, values)| (name, Tensor::vector(values))).to_vec();
        constants.extend([("w", weights(&[6, 6])), ("token", weights(&[1, 1, 6]))]);
        let mut source = graph(&[4, 6], &constants, nodes);
        source.inputs[0].shape.as_mut().unwrap()[0] = Extent::Fixed(1);
        let (graph, notice) = free(&source);
        let facts = graph.inputs[0].accepts(&[5, 4, 6]).then(|| probe::facts(&graph, Some(5), 0).unwrap());
        (notice, facts.map(|facts| facts["y"].sizes().unwrap()))
    }

    #[test]
    fn baked_sizes_and_tokens_follow_the_batch() {
        assert_eq!(freed(&[node("y = Reshape x flat")]), (None, Some(vec![5, 24])));
        assert_eq!(freed(&[node("y = Concat token x").with("axis", 1)]), (None, Some(vec![5, 5, 6])));
        let through_rows = ["r = Squeeze x zero", "p = Gemm r w", "y = Reshape p whole"];
        assert_eq!(freed(&through_rows.map(node)), (None, Some(vec![5, 4, 6])));
    }

    #[test]
    fn a_token_that_was_repeated_for_a_larger_batch_follows_it_too() {
        let constants = [("token", weights(&[1, 6])), ("pair", Tensor::vector(&[2, 1, 6]))];
        let nodes = [node("tokens = Expand token pair"), node("y = Concat tokens x").with("axis", 1)];
        let (graph, notice) = free(&with_batch_size(graph(&[4, 6], &constants, nodes), &Extent::Fixed(2)));
        assert_eq!((notice, probe::facts(&graph, Some(3), 0).unwrap()["y"].sizes().unwrap()), (None, vec![3, 5, 6]));
    }

    #[test]
    fn samples_are_followed_where_the_sequence_comes_first() {
        let swap = |text| node(text).with("perm", vec![1, 0, 2]);
        let middle =
            ["r = Reshape t rows", "p = Gemm r w", "h = Reshape p heads", "s = Softmax h", "u = Reshape s back"];
        let nodes = [&[swap("t = Transpose x")], &middle.map(node)[..], &[swap("y = Transpose u")]].concat();
        assert_eq!(freed(&nodes), (None, Some(vec![5, 4, 6])));
    }

    #[test]
    fn a_graph_that_would_mix_samples_keeps_its_batch_size() {
        for nodes in
            [vec![node("m = ReduceMean x").with("keepdims", 0), node("y = Sub x m")], vec![node("y = CumSum x zero")]]
        {
            let (notice, shape) = freed(&nodes);
            assert!(shape.is_none() && notice.unwrap().starts_with("the model is tied to batch size 1"));
        }
    }
}
