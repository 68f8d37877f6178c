//! Self-tests of every kernel but the quantizers and optimizers, at sizes that fill no tile or cube
//! evenly.
//!
//! Each function here adds its operators to a case, and returns the outputs to compare.

use anyhow::Result;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_graph::{Attribute, DType, Tensor};

use super::case::{Case, check};
use super::{CLOSE, SelfTest};

/// The self-tests of this module. `gemm_limit` is the limit for those whose gradients may round
/// their operands.
pub fn checks(gemm_limit: f64, large_rows: usize) -> Result<Vec<SelfTest>> {
    type Build = fn(&Case) -> Vec<String>;
    let table: [(&str, f64, Build); 18] = [
        ("Elementwise chains", CLOSE, elementwise),
        ("Activations", CLOSE, activations),
        ("Comparisons, integers and casts", 0.0, integers),
        ("Reductions", CLOSE, reductions),
        ("Softmax and LogSoftmax", CLOSE, softmax),
        ("Softmax cross-entropy", CLOSE, cross_entropy),
        (
            "LayerNormalization and RMSNormalization",
            CLOSE,
            normalization,
        ),
        ("Gather and scatter", CLOSE, indexing),
        ("TopK", 0.0, top_k),
        ("MaxPool and AveragePool", CLOSE, pooling),
        ("Transposes, slices and the like", CLOSE, layout),
        ("MatMul and Gemm", gemm_limit, matrix_products),
        ("A great depth", gemm_limit, great_depth),
        ("Conv", gemm_limit, convolutions),
        ("Depthwise Conv", gemm_limit, depthwise),
        (
            "Conv in one and three dimensions",
            gemm_limit,
            other_convolutions,
        ),
        ("Parts of feature maps", gemm_limit, parts_of_maps),
        ("GRU", gemm_limit, recurrent),
    ];
    let large = check("MatMul and Conv in large tiles", gemm_limit, |c| {
        large_tiles(c, large_rows)
    });
    table
        .into_iter()
        .map(|(name, limit, build)| check(name, limit, build))
        .chain([large])
        .collect()
}

fn elementwise(c: &Case) -> Vec<String> {
    let x = c.x(&[3, 41, 19]);
    let row = c.x(&[19]);
    let column = c.varying(c.random(&[3, 41, 1], 0.5, 2.0));
    let mixed = c.div(&c.sub(&c.mul(&x, &row), &c.op("Neg", &[&row])), &column);
    let positive = c.add(&c.op("Abs", &[&x]), &c.float(0.1));
    let of_positive = ["Sqrt", "Log", "Reciprocal"].map(|kind| c.op(kind, &[&positive]));
    let of_any = ["Exp", "Sin", "Cos", "Erf", "Floor", "Ceil", "Round", "Sign"]
        .map(|kind| c.op(kind, &[&x]));
    let pairs = ["Max", "Min", "Pow"].map(|kind| c.op(kind, &[&positive, &row]));
    let [rest, modulo] =
        [1, 0].map(|fmod| c.op_with("Mod", &[&x, &column], &[("fmod", fmod.into())]));
    let sum = |terms: &[String]| c.op("Sum", &terms.iter().map(String::as_str).collect::<Vec<_>>());
    vec![
        mixed,
        sum(&of_positive),
        sum(&of_any),
        sum(&pairs),
        rest,
        modulo,
        c.op("Pow", &[&x, &c.float(5.0)]),
    ]
}

fn activations(c: &Case) -> Vec<String> {
    let x = || c.varying(c.random(&[2100], -12.0, 12.0));
    let plain = ["Relu", "Sigmoid", "Tanh", "Softplus", "HardSwish", "Gelu"]
        .map(|kind| c.op(kind, &[&x()]));
    plain
        .into_iter()
        .chain([c.op_with("Gelu", &[&x()], &[("approximate", "tanh".into())])])
        .collect()
}

fn integers(c: &Case) -> Vec<String> {
    let a = c.given(c.random_integers(&[9, 130], -900, 900));
    let b = c.given(c.random_integers(&[130], 1, 6));
    let mut floats = c
        .random(&[1100], -9.0, 9.0)
        .to_f32()
        .iter()
        .map(|x| x.powi(7) / 30.0)
        .collect::<Vec<_>>();
    floats[0] = f32::NAN;
    let x = c.given(Tensor::from_f32(&[1100], floats));
    let pairs = ["Add", "Sub", "Mul", "Max", "Min"].map(|kind| c.op(kind, &[&a, &b]));
    let singles = ["Neg", "Abs", "Sign"].map(|kind| c.op(kind, &[&a]));
    let [less, equal, at_least] =
        ["Less", "Equal", "GreaterOrEqual"].map(|kind| c.op(kind, &[&a, &b]));
    let logic = c.op(
        "Xor",
        &[
            &c.op("Or", &[&less, &equal]),
            &c.op("And", &[&at_least, &c.cast(&a, DType::Bool)]),
        ],
    );
    let sum = pairs
        .iter()
        .chain(&singles)
        .fold(c.op("Where", &[&logic, &a, &b]), |sum, term| {
            c.add(&sum, term)
        });
    let narrowed = [DType::Float16, DType::BFloat16, DType::Bool].map(|to| c.cast(&x, to));
    let failing = ["Div", "Mod", "Pow"].map(|kind| c.op(kind, &[&a, &b]));
    let rest = c.op_with("Mod", &[&a, &b], &[("fmod", 1.into())]);
    let wrapped = c.cast(&c.scaled(&c.cast(&a, DType::Float32), 0.75), DType::Int32);
    let tests = [
        c.op("IsNaN", &[&x]),
        c.op("GreaterOrEqual", &[&x, &c.float(0.0)]),
        c.cast(&wrapped, DType::Int8),
    ];
    let wide = c.given(c.random_integers(&[300], -1 << 40, 1 << 40));
    let halves = [
        c.add(&wide, &c.int(3_000_000_000)),
        c.cast(&wide, DType::UInt32),
        c.cast(&wide, DType::Float32),
    ];
    [sum, logic, rest]
        .into_iter()
        .chain(halves)
        .chain(narrowed)
        .chain(failing)
        .chain(tests)
        .collect()
}

fn reductions(c: &Case) -> Vec<String> {
    let x = c.x(&[6, 35, 11]);
    let long = c.varying(c.random(&[70_000, 3], 0.999, 1.001));
    let sums = [&[0][..], &[1], &[2], &[0, 2], &[0, 1, 2]]
        .map(|axes| c.reduce("ReduceSum", &x, axes, false));
    let short = ["ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd"]
        .map(|kind| c.reduce(kind, &x, &[0], true));
    let given = c.given(c.random(&[70_000], -1.0, 1.0));
    let extremes = ["ReduceMax", "ReduceMin"].map(|kind| c.reduce(kind, &given, &[0], false));
    let halves = c.given(Tensor::from_f32(
        &[9000],
        (0..9000).map(|at| [2.0, 0.5, -1.0][at % 3]).collect(),
    ));
    let shared = [
        c.reduce("ReduceMean", &long, &[0], false),
        c.reduce("ReduceProd", &halves, &[0], false),
    ];
    sums.into_iter()
        .chain(short)
        .chain(extremes)
        .chain(shared)
        .collect()
}

fn softmax(c: &Case) -> Vec<String> {
    let along = |kind, shape: &[usize], axis: i64| {
        c.op_with(kind, &[&c.x(shape)], &[("axis", axis.into())])
    };
    vec![
        along("Softmax", &[70, 13], 1),
        along("Softmax", &[3, 5, 77], 1),
        along("LogSoftmax", &[3, 3001], 1),
    ]
}

fn cross_entropy(c: &Case) -> Vec<String> {
    let loss = |logits: &[usize]| {
        let shape = [&logits[..1], &logits[2..]].concat();
        let mut labels = c
            .random_integers(&shape, 0, logits[1] as i64)
            .to_i64()
            .into_owned();
        labels[1] = IGNORED_LABEL;
        let labels = c.given(Tensor::from_i64(&shape, labels));
        c.op_with(
            "qat.CrossEntropy",
            &[&c.x(logits), &labels],
            &[("axis", 1.into())],
        )
    };
    vec![loss(&[70, 10]), loss(&[3, 3001]), loss(&[2, 5, 9, 11])]
}

fn normalization(c: &Case) -> Vec<String> {
    let layer = |shape: &[usize]| {
        c.op(
            "LayerNormalization",
            &[&c.x(shape), &c.x(&shape[2..]), &c.x(&shape[2..])],
        )
    };
    vec![
        layer(&[3, 30, 24]),
        layer(&[2, 3, 1500]),
        c.op("RMSNormalization", &[&c.x(&[9, 70]), &c.x(&[70])]),
    ]
}

fn indexing(c: &Case) -> Vec<String> {
    let indices = |shape: &[usize], size: i64| c.given(c.random_integers(shape, -size, size));
    let picked = [
        c.gather(&c.x(&[50, 33]), &indices(&[4, 30], 50), 0),
        c.gather(&c.x(&[3, 7, 2]), &indices(&[9000], 7), 1),
    ];
    let rows = c.given(Tensor::from_i64(&[3, 1], vec![7, 0, 4]));
    let floats = |rows| c.given(c.random(&[rows, 5], -2.0, 2.0));
    let integers = |rows| c.given(c.random_integers(&[rows, 5], -9, 9));
    let scatter = |reduction: &str, x: &str, updates: &str| {
        c.op_with(
            "ScatterND",
            &[x, &rows, updates],
            &[("reduction", reduction.into())],
        )
    };
    let scattered = ["none", "add", "mul", "max", "min"]
        .into_iter()
        .flat_map(|reduction| {
            [
                scatter(reduction, &floats(9), &floats(3)),
                scatter(reduction, &integers(9), &integers(3)),
            ]
        });
    let flags = || c.given(c.random_integers(&[3, 5], 0, 2).cast(DType::Bool));
    let of_flags = c.op(
        "ScatterND",
        &[
            &flags(),
            &c.given(Tensor::from_i64(&[3, 1], vec![2, 0, 1])),
            &flags(),
        ],
    );
    picked
        .into_iter()
        .chain(scattered)
        .chain([of_flags])
        .collect()
}

fn top_k(c: &Case) -> Vec<String> {
    let ties = c.random_integers(&[2, 300, 3], -20, 20);
    let inputs = [c.given(ties.cast(DType::Float32)), c.given(ties)];
    let top = |x: &str, largest: i64| {
        c.op_with(
            "qat.TopKIndices",
            &[x, &c.ints(&[40])],
            &[("axis", 1.into()), ("largest", largest.into())],
        )
    };
    inputs.iter().flat_map(|x| [top(x, 0), top(x, 1)]).collect()
}

fn pooling(c: &Case) -> Vec<String> {
    // Whole numbers tie, as quantized values do.
    let x = || {
        c.varying(
            c.random_integers(&[2, 3, 17, 14], -4, 4)
                .cast(DType::Float32),
        )
    };
    let window: [(&str, &[usize]); 3] = [
        ("kernel_shape", &[3, 3]),
        ("strides", &[2, 2]),
        ("pads", &[1, 0, 1, 1]),
    ];
    let dilated: [(&str, &[usize]); 2] = [("kernel_shape", &[2, 3]), ("dilations", &[3, 2])];
    vec![
        c.windowed("MaxPool", &[&x()], &window, &[("ceil_mode", 1)]),
        c.windowed("MaxPool", &[&x()], &dilated, &[]),
        c.windowed("AveragePool", &[&x()], &window, &[]),
        c.windowed(
            "AveragePool",
            &[&x()],
            &window,
            &[("count_include_pad", 1), ("ceil_mode", 1)],
        ),
        c.windowed("AveragePool", &[&x()], &dilated, &[]),
        c.windowed(
            "MaxPool",
            &[&c.x(&[1, 2, 5, 6, 7])],
            &[("kernel_shape", &[2, 2, 3])],
            &[],
        ),
    ]
}

/// Operators that mostly run on burn's own kernels, whose results ours must be able to read.
fn layout(c: &Case) -> Vec<String> {
    let x = c.x(&[4, 6, 35]);
    let turned = c.transpose(&x, &[2, 0, 1]);
    let sliced = c.op(
        "Slice",
        &[
            &x,
            &c.ints(&[30]),
            &c.ints(&[2]),
            &c.ints(&[2]),
            &c.ints(&[-3]),
        ],
    );
    let padded = c.op(
        "Pad",
        &[&c.concat(&[&x, &sliced], 2), &c.ints(&[0, 1, 0, 0, 0, 2])],
    );
    let summed = c.op("CumSum", &[&padded, &c.int(1)]);
    let flags = c.concat(
        &[
            &c.op("Greater", &[&x, &c.float(0.0)]),
            &c.op("Less", &[&x, &c.float(1.0)]),
        ],
        1,
    );
    let first = c.op_with(
        "ArgMax",
        &[&c.op("Round", &[&turned])],
        &[("axis", 0.into())],
    );
    vec![
        c.op("Tanh", &[&turned]),
        c.op("Softmax", &[&summed]),
        c.reshape(&turned, &c.ints(&[-1])),
        c.op("Not", &[&flags]),
        first,
    ]
}

fn matrix_products(c: &Case) -> Vec<String> {
    let matmul = |a: &[usize], b: &[usize]| c.op("MatMul", &[&c.x(a), &c.x(b)]);
    let gemm = [
        ("transB", 1.into()),
        ("alpha", 0.5.into()),
        ("beta", 2.0.into()),
    ];
    vec![
        matmul(&[70, 45], &[45, 67]),
        matmul(&[2, 3, 17, 9], &[3, 9, 21]),
        matmul(&[9, 1100], &[1100, 10]),
        matmul(&[3, 2100], &[2100]),
        c.op_with(
            "Gemm",
            &[&c.x(&[33, 20]), &c.x(&[18, 20]), &c.x(&[18])],
            &gemm,
        ),
    ]
}

/// A layer whose weight's gradient sums so many terms that several cubes share them.
fn great_depth(c: &Case) -> Vec<String> {
    let x = c.given(c.random(&[2100, 24], -2.0, 2.0));
    vec![c.op("MatMul", &[&x, &c.op("Tanh", &[&c.x(&[24, 16])])])]
}

fn convolutions(c: &Case) -> Vec<String> {
    let conv = |weight: &[usize], lists: &[(&str, &[usize])]| {
        let inputs = [c.x(&[3, 18, 13, 11]), c.x(weight), c.x(&weight[..1])];
        c.windowed(
            "Conv",
            &inputs.each_ref().map(String::as_str),
            lists,
            &[("group", 18 / weight[1] as i64)],
        )
    };
    vec![
        conv(&[70, 18, 3, 3], &[("pads", &[1; 4])]),
        conv(
            &[20, 9, 3, 2],
            &[
                ("strides", &[2, 3]),
                ("dilations", &[2, 2]),
                ("pads", &[2, 0, 1, 1]),
            ],
        ),
        conv(&[12, 18, 1, 1], &[("strides", &[2, 2])]),
    ]
}

/// Layers with so many rows, which fill the largest tiles and the tall ones.
fn large_tiles(c: &Case, rows: usize) -> Vec<String> {
    vec![
        c.op("MatMul", &[&c.x(&[rows, 120]), &c.x(&[120, 128])]),
        c.op("Conv", &[&c.x(&[1, 8, rows / 8, 9]), &c.x(&[60, 8, 1, 2])]),
    ]
}

/// Splits, slices, joins and resizes what convolutions give, which a CPU keeps channels-last.
fn parts_of_maps(c: &Case) -> Vec<String> {
    let conv = |x: &str, inputs, outputs| c.op("Conv", &[x, &c.x(&[outputs, inputs, 1, 1])]);
    let map = conv(&c.x(&[2, 3, 6, 9]), 3, 20);
    let parts = c.multi(
        "Split",
        &[&map, &c.ints(&[7, 1, 12])],
        &[Attribute::new("axis", 1)],
        3,
    );
    let worked = conv(&parts[2], 12, 5);
    let joined = c.concat(&[&parts[1], &worked, &c.x(&[2, 2, 6, 9]), &parts[0]], 1);
    let bounds = [[1, 2], [6, 8], [2, 3], [2, 1]].map(|own| c.ints(&own));
    let [starts, ends, axes, steps] = bounds.each_ref().map(String::as_str);
    let window = c.op("Slice", &[&parts[2], starts, ends, axes, steps]);
    let resized = |x: &str, mode: &str| {
        let sizes = c.ints(&[2, 15, 11, 7]);
        c.op_with("Resize", &[x, "", "", &sizes], &[("mode", mode.into())])
    };
    vec![
        conv(&resized(&joined, "nearest"), 15, 4),
        resized(&joined, "linear"),
        c.concat(&[&window, &c.op("Tanh", &[&window])], 3),
        c.op("MatMul", &[&window, &c.x(&[6, 5])]),
        c.reshape(&parts[1], &c.ints(&[2, -1])),
    ]
}

fn depthwise(c: &Case) -> Vec<String> {
    let conv = |stride: usize| {
        let lists: [(&str, &[usize]); 2] = [("pads", &[1; 4]), ("strides", &[stride; 2])];
        c.windowed(
            "Conv",
            &[&c.x(&[3, 6, 21, 19]), &c.x(&[6, 1, 3, 3]), &c.x(&[6])],
            &lists,
            &[("group", 6)],
        )
    };
    vec![conv(1), conv(2)]
}

fn other_convolutions(c: &Case) -> Vec<String> {
    let conv = |x: &[usize], weight: &[usize]| {
        let strides = vec![2; x.len() - 2];
        let pads = vec![1; 2 * x.len() - 4];
        c.windowed(
            "Conv",
            &[&c.x(x), &c.x(weight)],
            &[("strides", &strides), ("pads", &pads)],
            &[],
        )
    };
    vec![
        conv(&[2, 9, 50], &[10, 9, 5]),
        conv(&[2, 2, 90], &[3, 2, 3]),
        conv(&[1, 8, 5, 6, 7], &[9, 8, 3, 2, 3]),
        conv(&[2, 2, 6, 6, 7], &[3, 2, 3, 3, 3]),
    ]
}

fn recurrent(c: &Case) -> Vec<String> {
    let weight = |shape: &[usize]| c.varying(c.random(shape, -0.5, 0.5));
    let lengths = c.given(c.random_integers(&[9], 0, 5).cast(DType::Int32));
    let inputs = [
        c.x(&[4, 9, 10]),
        weight(&[1, 24, 10]),
        weight(&[1, 24, 8]),
        weight(&[1, 48]),
        lengths,
    ];
    vec![c.op_with(
        "GRU",
        &inputs.each_ref().map(String::as_str),
        &[("hidden_size", 8.into())],
    )]
}
