//! Small causal transformers with random weights, in the forms that exporters write.

use qat::Batch;
use qat_graph::{DType, Extent, Graph, Model, Node, Tensor, ValueInfo};

use crate::support::{batch, integers, node, random, uniform};

pub const VOCABULARY: usize = 1024;
pub const WIDTH: usize = 64;
const HIDDEN: usize = 128;
const HEAD_SIZE: usize = 16;
const BLOCKS: usize = 3;

/// How a transformer is spelled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// As onnxruntime-genai's builder writes it, with fused operators and a tied table.
    Builder,
    /// With RMS normalization and attention spelled out, and a head of its own.
    Spelled,
    /// The same with LayerNormalization, and with the table written twice.
    LayerNorm,
}

struct Transformer {
    style: Style,
    graph: Graph,
}

/// Builds a transformer with a few weights that are far larger than the rest, as trained ones
/// have.
pub fn transformer(style: Style) -> Model {
    let tokens = ["batch", "length"].map(|name| Extent::Named(name.into()));
    let mut net = Transformer {
        style,
        graph: Graph::default(),
    };
    let inputs = ["input_ids", "attention_mask"];
    net.graph.inputs =
        Vec::from(inputs.map(|name| ValueInfo::new(name, DType::Int64, tokens.clone())));
    let logits = tokens.into_iter().chain([Extent::Fixed(VOCABULARY)]);
    net.graph.outputs = vec![ValueInfo::new("logits", DType::Float32, logits)];
    net.add_inputs();

    let mut stream = ["embedded".to_owned(), String::new()];
    for block in 0..BLOCKS {
        let normal = net.normalize(&mut stream, &format!("{block}.first"));
        let mixed = net.attention(&normal, block);
        stream[1] = net.layer(&mixed, &format!("{block}.out"), [WIDTH, WIDTH]);
        let normal = net.normalize(&mut stream, &format!("{block}.second"));
        let gate = net.layer(&normal, &format!("{block}.gate"), [WIDTH, HIDDEN]);
        let up = net.layer(&normal, &format!("{block}.up"), [WIDTH, HIDDEN]);
        net.add(&format!("{gate}.open = Sigmoid {gate}"));
        net.add(&format!("{gate}.gated = Mul {gate}.open {up}"));
        let gated = format!("{gate}.gated");
        stream[1] = net.layer(&gated, &format!("{block}.down"), [HIDDEN, WIDTH]);
    }
    let normal = net.normalize(&mut stream, "last");
    net.add(&format!("logits = MatMul {normal} head.weight"));
    net.graph.prune();
    Model {
        ir_version: 10,
        opsets: vec![(String::new(), 21), ("com.microsoft".into(), 1)],
        graph: net.graph,
        ..Model::default()
    }
}

/// Returns so many random texts of 16 tokens, of which every third ends in padding.
pub fn texts(count: usize, seed: u64) -> Batch {
    let mut below = random(seed);
    let ids = Vec::from_iter((0..count * 16).map(|_| below(VOCABULARY) as i64));
    let mask = Vec::from_iter((0..count * 16).map(|at| i64::from(at % 48 < 43)));
    batch(&[
        ("input_ids", integers(DType::Int64, &[count, 16], &ids)),
        (
            "attention_mask",
            integers(DType::Int64, &[count, 16], &mask),
        ),
    ])
}

impl Transformer {
    fn add(&mut self, text: &str) {
        self.push(node(text));
    }

    fn push(&mut self, node: Node) {
        let name = format!("/{}", node.outputs[0]);
        self.graph.nodes.push(Node { name, ..node });
    }

    /// Stores random values around `centre`, of which every 29th is `outlier` times as large.
    fn store(&mut self, name: &str, shape: &[usize], [centre, size, outlier]: [f32; 3]) {
        let seed = self.graph.initializers.len() as u64 + 1;
        let mut values = uniform(shape, size, seed).into_f32();
        for (at, value) in values.iter_mut().enumerate() {
            *value = (*value + centre) * if at % 29 == 3 { outlier } else { 1.0 };
        }
        self.graph
            .set_constant(name, Tensor::from_f32(shape, values));
    }

    /// Adds the table, the lookup, and what attention needs to know of the inputs.
    fn add_inputs(&mut self) {
        self.store("table", &[VOCABULARY, WIDTH], [0.1, 0.2, 3.0]);
        let head = self.graph.constant("table").unwrap().transposed();
        self.graph.set_constant("head.weight", head);
        match self.style {
            Style::Builder => self.add("tied = Transpose head.weight"),
            Style::Spelled => self.store("head.weight", &[WIDTH, VOCABULARY], [0.0, 0.3, 1.0]),
            Style::LayerNorm => {}
        }
        let table = if self.style == Style::Builder {
            "tied"
        } else {
            "table"
        };
        self.add(&format!("embedded = Gather {table} input_ids"));

        for (name, value) in [
            ("one", Tensor::vector(&[1])),
            ("last_axis", Tensor::vector(&[-1])),
            ("two", Tensor::scalar(2.0)),
            ("tiny", Tensor::scalar(1e-5)),
            ("hidden", Tensor::scalar(-1e4)),
        ] {
            self.graph.set_constant(name, value);
        }
        let to_int32 = i64::from(DType::Int32.to_onnx());
        self.push(node("lengths = ReduceSum attention_mask one").with("keepdims", 0));
        self.add("ends = Sub lengths one");
        self.push(node("ends32 = Cast ends").with("to", to_int32));
        // As in PyTorch's exports, each block's mask follows from the shape of the first value.
        self.add("sizes = Shape embedded");
        self.add("length = Gather sizes one");
        self.push(node("length32 = Cast length").with("to", to_int32));
        self.push(node("square = Concat length length").with("axis", 0));
        self.add("filled = Expand hidden square");
        self.graph
            .set_constant("above", Tensor::from_i64(&[], vec![1]));
        self.add("future = Trilu filled above");
    }

    /// Adds a product, and returns its output.
    fn layer(&mut self, input: &str, name: &str, shape: [usize; 2]) -> String {
        self.store(&format!("{name}.weight"), &shape, [0.0, 0.1, 6.0]);
        self.add(&format!("{name} = MatMul {input} {name}.weight"));
        if !name.ends_with("out") && !name.ends_with("qkv") {
            return name.into();
        }
        self.store(&format!("{name}.bias"), &shape[1..], [0.0, 0.3, 1.0]);
        self.add(&format!("{name}.biased = Add {name} {name}.bias"));
        format!("{name}.biased")
    }

    /// Adds any second term of the stream to the first, and returns the normalized sum.
    fn normalize(&mut self, stream: &mut [String; 2], name: &str) -> String {
        self.store(&format!("{name}.gain"), &[WIDTH], [1.0, 0.5, 2.0]);
        let [mut x, term] = stream.clone();
        if !term.is_empty() {
            stream[0] = format!("{name}.sum");
            if self.style == Style::Builder {
                self.add(&format!(
                    "{name} _ _ {name}.sum = com.microsoft.SkipSimplifiedLayerNormalization \
                     {x} {term} {name}.gain"
                ));
                return name.into();
            }
            self.add(&format!("{name}.sum = Add {x} {term}"));
            x.clone_from(&stream[0]);
        }
        match self.style {
            Style::Builder => self.add(&format!(
                "{name} = SimplifiedLayerNormalization {x} {name}.gain"
            )),
            Style::LayerNorm => self.add(&format!("{name} = LayerNormalization {x} {name}.gain")),
            Style::Spelled => {
                self.add(&format!("{name}.squares = Pow {x} two"));
                self.add(&format!(
                    "{name}.mean = ReduceMean {name}.squares last_axis"
                ));
                self.add(&format!("{name}.raised = Add {name}.mean tiny"));
                self.add(&format!("{name}.root = Sqrt {name}.raised"));
                self.add(&format!("{name}.inverse = Reciprocal {name}.root"));
                self.add(&format!("{name}.unit = Mul {x} {name}.inverse"));
                self.add(&format!("{name} = Mul {name}.gain {name}.unit"));
            }
        }
        name.into()
    }

    fn attention(&mut self, input: &str, block: usize) -> String {
        let name = format!("{block}.mixed");
        if self.style != Style::Builder {
            let keys = self.layer(input, &format!("{block}.keys"), [WIDTH, WIDTH]);
            let turn = node(&format!("{name}.turned = Transpose {keys}"));
            self.push(turn.with("perm", vec![0_i64, 2, 1]));
            self.add(&format!("{name}.scores = MatMul {keys} {name}.turned"));
            self.add(&format!("{name}.causal = Add {name}.scores future"));
            self.add(&format!("{name}.shares = Softmax {name}.causal"));
            self.add(&format!("{name} = MatMul {name}.shares {keys}"));
            return name;
        }
        let packed = self.layer(input, &format!("{block}.qkv"), [WIDTH, 8 * HEAD_SIZE]);
        let attention = node(&format!(
            "{name} = com.microsoft.GroupQueryAttention {packed} _ _ _ _ ends32 length32"
        ));
        let mut attention = attention.with("num_heads", 4).with("kv_num_heads", 2);
        if block == 1 {
            attention = attention
                .with("local_window_size", 8)
                .with("sliding_window_cache", 1);
        }
        self.push(attention);
        name
    }
}
