//! Tests of decoders as onnxruntime-genai's builder writes them: with GroupQueryAttention, and one
//! packed table that both MatMulNBits and GatherBlockQuantized read.

use qat::{Batch, CheckpointState, GenerateOptions, Loss};
use qat_graph::{DType, Extent, Model, Node, Tensor, ValueInfo};

use crate::support::{
    Opened, Scratch, assert_close, batch, bytes, integers, model, node, norm, options, random, run,
    uniform, with_inputs,
};

const WIDTH: usize = 32;
const VOCABULARY: usize = 40;
const BLOCK_SIZE: usize = 16;
const BLOCKS: usize = WIDTH / BLOCK_SIZE;
const LENGTH: usize = 6;

/// How the weights of a decoder are packed.
#[derive(Clone, Copy, Debug)]
struct Form {
    bits: usize,
    has_zero_points: bool,
}

const INT4: Form = Form {
    bits: 4,
    has_zero_points: false,
};

fn forms() -> impl Iterator<Item = Form> {
    [2, 4, 8].into_iter().flat_map(|bits| {
        [false, true].map(|has_zero_points| Form {
            bits,
            has_zero_points,
        })
    })
}

/// A weight with [`WIDTH`] elements for each of its columns.
struct Weight {
    name: &'static str,
    form: Form,
    columns: usize,
    levels: Vec<u8>,
    scales: Vec<f32>,
    zero_points: Vec<u8>,
}

impl Weight {
    /// Makes random levels, and scales of both signs of which the first is 0.
    fn random(name: &'static str, columns: usize, form: Form) -> Self {
        let mut below = random(columns as u64);
        let mut levels = |count| (0..count).map(|_| below(1 << form.bits) as u8).collect();
        let limit = 0.8 / (1 << form.bits) as f32;
        let mut scales = uniform(&[columns * BLOCKS], limit, 7).into_f32();
        scales[0] = 0.0;
        Self {
            name,
            form,
            columns,
            scales,
            levels: levels(columns * WIDTH),
            zero_points: if form.has_zero_points {
                levels(columns * BLOCKS)
            } else {
                vec![1 << (form.bits - 1); columns * BLOCKS]
            },
        }
    }

    /// Returns the floats that it stands for, with a row for each column.
    fn floats(&self) -> Tensor {
        let value = |(at, &level): (usize, &u8)| {
            let block = at / BLOCK_SIZE;
            (f32::from(level) - f32::from(self.zero_points[block])) * self.scales[block]
        };
        let values = self.levels.iter().enumerate().map(value).collect();
        Tensor::from_f32(&[self.columns, WIDTH], values)
    }

    /// Packs so many levels for each column into whole bytes.
    fn packed(&self, levels: &[u8], shape: &[usize]) -> Tensor {
        let bits = self.form.bits;
        let byte = |levels: &[u8]| {
            let placed = levels.iter().enumerate();
            placed.map(|(at, level)| level << (at * bits)).sum::<u8>()
        };
        let columns = levels.chunks(levels.len() / self.columns);
        let bytes: Vec<u8> = columns
            .flat_map(|column| column.chunks(8 / bits).map(byte))
            .collect();
        Tensor::from_bytes(DType::UInt8, shape, bytes).unwrap()
    }

    fn store(&self, model: &mut Model) {
        let Self { name, columns, .. } = *self;
        let bits = self.form.bits;
        let graph = &mut model.graph;
        let shape = [columns, BLOCKS, BLOCK_SIZE * bits / 8];
        graph.set_constant(name, self.packed(&self.levels, &shape));
        let scales = Tensor::from_f32(&[columns, BLOCKS], self.scales.clone());
        graph.set_constant(&format!("{name}_scales"), scales);
        if self.form.has_zero_points {
            let shape = [columns, (BLOCKS * bits).div_ceil(8)];
            let zero_points = self.packed(&self.zero_points, &shape);
            graph.set_constant(&format!("{name}_zeros"), zero_points);
        }
    }

    /// Completes a node that has its first two inputs.
    fn reader(&self, start: &str) -> Node {
        let name = self.name;
        let mut reader = node(&format!("{start} {name}_scales"));
        if self.form.has_zero_points {
            reader.inputs.push(format!("{name}_zeros"));
        }
        reader
            .with("bits", self.form.bits)
            .with("block_size", BLOCK_SIZE)
    }

    fn product(&self, y: &str, x: &str) -> Node {
        self.reader(&format!(
            "{y} = com.microsoft.MatMulNBits {x} {}",
            self.name
        ))
        .with("K", WIDTH)
        .with("N", self.columns)
    }
}

/// Builds a decoder of one block around the nodes that look up, project and give the logits.
fn decoder(lookup: Vec<Node>, projection: Node, head: Node) -> Model {
    let attention = node(
        "mixed present.0.key present.0.value = com.microsoft.GroupQueryAttention qkv _ _ \
         past_key_values.0.key past_key_values.0.value last total cosines sines",
    );
    let body = [
        node("count = ReduceSum attention_mask one").with("keepdims", 0),
        node("last = Sub count one"),
        node("total = Shape attention_mask").with("start", 1),
        node("normed = SimplifiedLayerNormalization h gain"),
        projection,
        attention
            .with("num_heads", 2)
            .with("kv_num_heads", 1)
            .with("do_rotary", 1),
        node("sum = Add h mixed"),
        head,
    ];
    let constants = [
        ("one", Tensor::vector(&[1])),
        ("gain", uniform(&[WIDTH], 1.0, 1)),
        ("cosines", uniform(&[LENGTH, 8], 1.0, 2)),
        ("sines", uniform(&[LENGTH, 8], 1.0, 3)),
    ];
    let named = |name: &str| Extent::Named(name.into());
    let tokens = |name| ValueInfo::new(name, DType::Int64, [named("batch"), named("length")]);
    let past = |name| {
        let shape = [
            named("batch"),
            Extent::Fixed(1),
            named("past"),
            named("size"),
        ];
        ValueInfo::new(name, DType::Float32, shape)
    };
    let inputs = [
        tokens("input_ids"),
        tokens("attention_mask"),
        past("past_key_values.0.key"),
        past("past_key_values.0.value"),
    ];
    let nodes = [lookup, body.into()].concat();
    with_inputs(model(&[], &constants, nodes), inputs)
}

fn weights(form: Form) -> [Weight; 2] {
    [
        Weight::random("table", VOCABULARY, form),
        Weight::random("qkv.weight", 2 * WIDTH, form),
    ]
}

fn packed_decoder(form: Form) -> Model {
    let [table, qkv] = weights(form);
    let lookup = vec![
        node("rows = Reshape table rows_shape"),
        table.reader("h = com.microsoft.GatherBlockQuantized rows input_ids"),
    ];
    let head = table.product("logits", "sum");
    let mut model = decoder(lookup, qkv.product("qkv", "normed"), head);
    let rows_shape = Tensor::vector(&[VOCABULARY as i64, -1]);
    model.graph.set_constant("rows_shape", rows_shape);
    table.store(&mut model);
    qkv.store(&mut model);
    model
}

/// Builds the float decoder that computes what the packed one does, with its weights times `factor`.
fn float_decoder(form: Form, factor: f32) -> Model {
    let lookup = vec![
        node("rows = Transpose table"),
        node("h = Gather rows input_ids"),
    ];
    let projection = node("qkv = MatMul normed qkv.weight");
    let mut model = decoder(lookup, projection, node("logits = MatMul sum table"));
    for weight in weights(form) {
        let matrix = weight.floats().transposed();
        let values = matrix.to_f32().iter().map(|value| value * factor).collect();
        let scaled = Tensor::from_f32(matrix.shape(), values);
        model.graph.set_constant(weight.name, scaled);
    }
    model
}

/// Returns random texts with random labels.
fn texts(count: usize) -> Batch {
    let mut below = random(5);
    let shape = [count, LENGTH];
    let mut ids = || {
        let ids: Vec<i64> = (0..count * LENGTH)
            .map(|_| below(VOCABULARY) as i64)
            .collect();
        integers(DType::Int64, &shape, &ids)
    };
    batch(&[
        ("input_ids", ids()),
        ("labels", ids()),
        (
            "attention_mask",
            Tensor::from_i64(&shape, vec![1; count * LENGTH]),
        ),
    ])
}

fn learning_scales(freeze: &[&str]) -> GenerateOptions {
    options(|options| {
        options.loss.kind = Loss::CrossEntropy;
        options.learn_scales = true;
        options.freeze = freeze.iter().map(|name| name.to_string()).collect();
    })
}

const LEVELS: [&str; 2] = ["table", "qkv.weight"];

#[test]
fn a_packed_decoder_computes_what_its_floats_do() {
    let data = texts(3);
    for form in forms() {
        let expected = run(&float_decoder(form, 1.0), &data);
        let actual = run(&packed_decoder(form), &data);
        assert_close(&format!("{form:?}"), &actual, &expected, 1e-5, 0.0);
    }
}

#[test]
fn the_export_keeps_the_form_whether_the_levels_train_or_not() {
    let data = texts(4);
    for form in forms() {
        for frozen in [&LEVELS[..], &[]] {
            let what = format!("{form:?} with {frozen:?} frozen");
            let source = packed_decoder(form);
            let mut opened = Opened::new(&bytes(&source), &learning_scales(frozen));
            assert!(bytes(&opened.export()) == bytes(&source), "{what}");
            assert_close(
                &what,
                &opened.output(&data),
                &run(&source, &data),
                1e-5,
                0.0,
            );

            let before = opened.module.eval_step(&data).unwrap().loss;
            opened.train(&data, 10, 0.02);
            let after = opened.module.eval_step(&data).unwrap().loss;
            assert!(after < 0.97 * before, "{what}: {before} to {after}");
            let trained = opened.export();
            assert_eq!(trained.graph.nodes, source.graph.nodes);
            assert!((trained.graph.initializers.keys()).eq(source.graph.initializers.keys()));
            let has_changed = |name| trained.graph.constant(name) != source.graph.constant(name);
            assert!(has_changed("table_scales"), "{what}");
            assert_eq!(has_changed("table"), frozen.is_empty(), "{what}");
            // A block whose scale is 0 trains with a tiny one.
            assert_close(
                &what,
                &run(&trained, &data),
                &opened.output(&data),
                1e-4,
                0.0,
            );
        }
    }
}

#[test]
fn the_gradient_of_a_frozen_weights_scale_follows_from_that_of_its_floats() {
    let data = texts(3);
    let mut packed = Opened::new(&bytes(&packed_decoder(INT4)), &learning_scales(&LEVELS));
    let mut float = Opened::new(&bytes(&float_decoder(INT4, 1.0)), &learning_scales(&[]));
    packed.module.train_step(&data).unwrap();
    float.module.train_step(&data).unwrap();
    for weight in weights(INT4) {
        let by_rows = Tensor::from_f32(&[WIDTH, weight.columns], float.gradient(weight.name));
        let mut expected = vec![0.0; weight.scales.len()];
        for (at, slope) in by_rows.transposed().to_f32().iter().enumerate() {
            expected[at / BLOCK_SIZE] += slope * (f32::from(weight.levels[at]) - 8.0);
        }
        let actual = packed.gradient(&format!("{}_scales", weight.name));
        assert_close(weight.name, &actual, &expected, 1e-4, 0.0);
        // The checkpoint holds two words for each column, and no floats.
        assert_eq!(packed.parameter(weight.name).len(), 2 * weight.columns);
    }
}

#[test]
fn a_table_that_something_else_reads_is_refused_by_name() {
    let mut source = packed_decoder(INT4);
    source.graph.nodes.push(node("copy = Identity table"));
    let copy = ValueInfo::new(
        "copy",
        DType::UInt8,
        [None.into(), None.into(), None.into()],
    );
    source.graph.outputs.push(copy);
    let scratch = Scratch::new();
    scratch.write("packed.onnx", bytes(&source));
    scratch.fails(
        "qat-gen packed.onnx --out a",
        &["GatherBlockQuantized node that makes 'h'", "packed weights"],
    );
}

/// Builds a model that only looks its tokens up in a large table and scores them by it, with a bias.
fn large_vocabulary(rows: usize) -> (Model, Model) {
    let table = Weight::random("table", rows, INT4);
    let tokens = [Extent::Named("batch".into()), Extent::Fixed(LENGTH)];
    let with_bias = |mut nodes: Vec<Node>| {
        nodes.push(node("logits = Add product bias"));
        let model = model(&[], &[("bias", uniform(&[rows], 1.0, 1))], nodes);
        with_inputs(
            model,
            [ValueInfo::new("input_ids", DType::Int64, tokens.clone())],
        )
    };
    let mut packed = with_bias(vec![
        node("rows = Reshape table rows_shape"),
        table.reader("h = com.microsoft.GatherBlockQuantized rows input_ids"),
        table.product("product", "h"),
    ]);
    let rows_shape = Tensor::vector(&[rows as i64, -1]);
    packed.graph.set_constant("rows_shape", rows_shape);
    table.store(&mut packed);
    let mut float = with_bias(vec![
        node("h = Gather table input_ids"),
        node("columns = Transpose table"),
        node("product = MatMul h columns"),
    ]);
    float
        .graph
        .set_constant("table", uniform(&[rows, WIDTH], 0.3, 2));
    (packed, float)
}

#[test]
fn a_loss_in_chunks_has_the_gradients_of_the_whole() {
    // 276 rows of 2¹⁶ logits make two chunks, and half of them one.
    let (packed, float) = large_vocabulary(1 << 16);
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(&float));
    let mut mixed = learning_scales(&["table"]);
    mixed.float_model = Some(scratch.path("float.onnx"));
    mixed.distill_weight = Some(0.5);
    let mut opened = Opened::new(&bytes(&packed), &mixed);

    let part = |samples: std::ops::Range<usize>| {
        let places = samples.start * LENGTH..samples.end * LENGTH;
        let ids = |step: usize| {
            let ids = places.clone().map(|at| (at * step) as i64).collect();
            Tensor::from_i64(&[samples.len(), LENGTH], ids)
        };
        batch(&[("input_ids", ids(3)), ("labels", ids(7))])
    };
    let mut results_of = |samples| {
        opened.module.lazy_reset_grad();
        let loss = opened.module.train_step(&part(samples)).unwrap().loss;
        [
            vec![loss],
            opened.gradient("table_scales"),
            opened.gradient("bias"),
        ]
    };
    let whole = results_of(0..46);
    let [first, second] = [0..23, 23..46].map(results_of);
    for ((whole, first), second) in whole.iter().zip(first).zip(second) {
        let mean: Vec<f32> = first
            .iter()
            .zip(second)
            .map(|(a, b)| (a + b) / 2.0)
            .collect();
        assert!(whole.len() == mean.len());
        let error: Vec<f32> = whole.iter().zip(&mean).map(|(a, b)| a - b).collect();
        assert!(
            norm(&error) < 1e-4 * norm(&mean),
            "{}",
            norm(&error) / norm(&mean)
        );
    }
}

#[test]
fn a_remembered_teacher_gives_the_weights_that_a_fresh_one_does() {
    let scratch = Scratch::new();
    scratch.write("packed.onnx", bytes(&packed_decoder(INT4)));
    scratch.write("float.onnx", bytes(&float_decoder(INT4, 1.1)));
    let data = texts(8);
    data.save_npz(scratch.path("data.npz")).unwrap();
    let mut distilling = learning_scales(&LEVELS);
    distilling.loss.kind = Loss::Distill;
    distilling.float_model = Some(scratch.path("float.onnx"));
    let mut opened = Opened::new(&scratch.path("packed.onnx"), &distilling);

    // Each step of the run is an epoch, in which the samples come in another order.
    let folder = opened.folder.path().to_owned();
    scratch.succeeds(&format!(
        "qat train {} --data data.npz --steps 4 --batch-size 8 --lr 0.01 --schedule constant",
        folder.display()
    ));
    let first = opened.parameter("table_scales");
    opened.train(&data, 4, 0.01);
    let trained = CheckpointState::load(folder.join("trained.safetensors")).unwrap();
    let moved = |scales: Vec<f32>| -> Vec<f32> {
        let pairs = scales.iter().zip(&first);
        pairs.map(|(new, old)| new - old).collect()
    };
    let actual = moved(trained.parameter("table_scales").unwrap().to_f32());
    let expected = moved(opened.parameter("table_scales"));
    assert!(norm(&expected) > 0.0);
    assert_close("the scales' steps", &actual, &expected, 1e-3, 0.0);
}

#[test]
fn a_large_model_keeps_its_levels_and_a_small_one_reports_its_layers() {
    let scratch = Scratch::new();
    let finetune = |depth: usize, flags: &str| {
        const COLUMNS: usize = 4100;
        let blocks = depth / 256;
        let levels = vec![0b1101_0010; COLUMNS * depth / 4];
        let constants = [
            (
                "w",
                Tensor::from_bytes(DType::UInt8, &[COLUMNS, blocks, 64], levels).unwrap(),
            ),
            (
                "scales",
                Tensor::from_f32(&[COLUMNS, blocks], vec![-0.01; COLUMNS * blocks]),
            ),
        ];
        let mut product = node("y = com.microsoft.MatMulNBits x w scales")
            .with("K", depth)
            .with("N", COLUMNS)
            .with("bits", 2)
            .with("block_size", 256);
        product.name = "dense".into();
        let source = model(&[depth], &constants, [product]);
        scratch.write("packed.onnx", bytes(&source));
        let data = [
            ("x", uniform(&[4, depth], 1.0, 1)),
            ("target", Tensor::zeros(DType::Float32, &[4, COLUMNS])),
        ];
        batch(&data).save_npz(scratch.path("data.npz")).unwrap();
        let output = scratch.call(&format!(
            "qat finetune packed.onnx --data data.npz --out out.onnx --steps 2 --lr 1e-3{flags}"
        ));
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{log}");
        (source, log)
    };

    let (source, log) = finetune(4096, "");
    assert!(
        log.contains("packed weights keep their levels (1, such as 'w'): their scales train"),
        "{log}"
    );
    let trained = qat_onnx::read(&scratch.path("out.onnx")).unwrap();
    let has_changed = |name| trained.graph.constant(name) != source.graph.constant(name);
    assert!(has_changed("scales") && !has_changed("w"));

    let (_, log) = finetune(256, " --report report.html");
    assert!(!log.contains("keep their levels"), "{log}");
    assert!(
        String::from_utf8(scratch.read("report.html"))
            .unwrap()
            .contains("dense/MatMul")
    );
}
