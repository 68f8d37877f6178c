//! RoiAlign, which pools regions of images into bins. As in torchvision, the regions' coordinates
//! take no gradient.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, RegionSpec, show_dims};

use super::Declared::{self, Choice, Float, Int};
use super::Operator;
use super::attributes::count_or;
use super::broadcast::agree;
use super::gather::{check_index_type, scatter_flat};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

/// The gradient of the images. It takes RoiAlign's inputs, and then the gradient of its output.
pub const ROI_ALIGN_GRAD: &str = "qat.RoiAlignGrad";

/// The largest `sampling_ratio`. Time grows with its square.
const MAX_SAMPLES: usize = 256;

const ATTRIBUTES: &[Declared] = &[
    Choice(
        "coordinate_transformation_mode",
        &["half_pixel", "output_half_pixel"],
    ),
    Choice("mode", &["avg", "max"]),
    Int("output_height"),
    Int("output_width"),
    Int("sampling_ratio"),
    Float("spatial_scale"),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("RoiAlign", 3..=3, |ctx| Ok(vec![pooled(ctx)?]))
        .attributes(ATTRIBUTES)
        .settings(&[1])
        .gradient_of(&[0], |g, _| {
            let inputs = [g.x(0), g.x(1), g.x(2), &g.dy()];
            Ok(g.op_like(ROI_ALIGN_GRAD, &inputs, g.ctx.node))
        }),
    Operator::new(ROI_ALIGN_GRAD, 4..=4, |ctx| {
        agree(&pooled(ctx)?.shape, &ctx.float_input(3)?.shape)?;
        Ok(vec![ctx.input(0).like()])
    })
    .attributes(ATTRIBUTES)
    .body(gradient_body),
];

/// Reads the operator's attributes.
pub fn spec(node: &Node) -> Result<RegionSpec> {
    let samples = match node.int("sampling_ratio") {
        None | Some(0) => None,
        Some(_) => Some(count_or(node, "sampling_ratio", 1)?),
    };
    ensure!(
        samples <= Some(MAX_SAMPLES),
        "its sampling_ratio is {}, and at most {MAX_SAMPLES} is supported",
        samples.unwrap_or(0)
    );
    Ok(RegionSpec {
        bins: [
            count_or(node, "output_height", 1)?,
            count_or(node, "output_width", 1)?,
        ],
        samples,
        scale: node.float("spatial_scale").unwrap_or(1.0),
        half_pixel: node.text("coordinate_transformation_mode") != Some("output_half_pixel"),
        takes_max: node.text("mode") == Some("max"),
    })
}

/// Returns the image of each region, and refuses one that a batch of this size lacks.
pub fn images(indices: &Tensor, batch_size: usize) -> Result<Vec<usize>> {
    let image = |&index: &i64| {
        usize::try_from(index)
            .ok()
            .filter(|&image| image < batch_size)
            .with_context(|| format!("a region is in image {index} of a batch of {batch_size}"))
    };
    indices.to_i64().iter().map(image).collect()
}

fn pooled(ctx: &InferenceContext) -> Result<Fact> {
    let x = ctx.float_input(0)?;
    let indices = ctx.input(2);
    ensure!(
        x.rank() == 4,
        "its images have shape {}, but must have four axes",
        show_dims(&x.shape)
    );
    check_index_type(indices)?;
    let count = agree(&indices.shape, &[Unknown])?[0];
    let count = agree(&ctx.float_input(1)?.shape, &[count, Known(4)])?[0];
    let [rows, columns] = spec(ctx.node)?.bins.map(Known);
    Ok(x.with_shape([count, x.shape[1], rows, columns]))
}

/// Writes the gradient in standard operators, on tensors of `[regions, channels, rows, columns,
/// taps]`.
fn gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let spec = spec(node)?;
    let [x, boxes, images, dy] = node.first_inputs();
    let [rows, columns] = [0, 1].map(|axis| {
        let spread = if axis == 0 { [1, 3, 5] } else { [1, 2, 4] };
        axis_taps(b, spec, x, boxes, axis).map(|taps| b.unsqueeze(&taps, &spread))
    });
    let taps = b.mul(&b.dim(&rows[0], 4), &b.dim(&columns[0], 5));
    let joined = |pairs: &str| b.reshape_to(pairs, &[&b.dims(pairs, 0, Some(4)), &taps]);
    let pixels = joined(&b.add(&b.mul(&rows[0], &b.dim(x, 3)), &columns[0]));
    let weights = joined(&b.mul(&rows[1], &columns[1]));

    let channels = b.dim(x, 1);
    let first_planes = b.mul(&b.cast(images, DType::Int64), &channels);
    let planes = b.add(&b.unsqueeze(&first_planes, &[1]), &b.range(&channels));
    let origins = b.mul(&planes, &b.mul(&b.dim(x, 2), &b.dim(x, 3)));
    let positions = b.add(&b.unsqueeze(&origins, &[2, 3, 4]), &pixels);
    let mut slopes = b.mul(&b.unsqueeze(dy, &[4]), &weights);
    if spec.takes_max {
        let values = b.gather(&b.reshape(x, &b.ints(&[-1])), &positions, 0);
        let winner = b.op_with(
            "ArgMax",
            &[&b.mul(&values, &weights)],
            &[("axis", 4.into())],
        );
        slopes = b.only_where(&b.op("Equal", &[&winner, &b.range(&taps)]), &slopes);
    }
    Ok(vec![scatter_flat(b, &slopes, &positions, &b.shape(x))])
}

/// Writes the pixels that the bins read along the height or the width, and their weights, each as
/// `[regions, bins, taps]`.
fn axis_taps(b: &Builder, spec: RegionSpec, x: &str, boxes: &str, axis: usize) -> [String; 2] {
    let [zero, half, one] = [0.0, 0.5, 1.0].map(|number| b.float(number));
    let floats = |integers: &str| b.cast(integers, DType::Float32);
    let [start, end] = [1 - axis, 3 - axis].map(|column| {
        let coordinate = b.unsqueeze(&b.gather(boxes, &b.indices([column]), 1), &[2]);
        let offset = if spec.half_pixel { &half } else { &zero };
        b.sub(&b.scaled(&coordinate, spec.scale), offset)
    });
    let mut length = b.sub(&end, &start);
    if !spec.half_pixel {
        length = b.op("Max", &[&length, &one]);
    }
    let bin_size = b.div(&length, &b.float(spec.bins[axis] as f32));
    let count = match spec.samples {
        Some(count) => b.float(count as f32),
        None => b.op("Ceil", &[&bin_size]),
    };
    let divisor = b.op("Max", &[&count, &one]);
    let counts = [&b.unsqueeze(&one, &[0]), &b.reshape(&count, &b.ints(&[-1]))];
    let most = b.reduce(
        "ReduceMax",
        &b.concat(&[counts[0], counts[1]], 0),
        &[],
        false,
    );
    // A region with fewer samples than the most repeats its last, which leaves a maximum as it is.
    let slots = floats(&b.range(&b.cast(&most, DType::Int64)));
    let samples = b.op("Min", &[&slots, &b.sub(&divisor, &one)]);
    let bins = b.unsqueeze(&floats(&b.range(&b.indices([spec.bins[axis]]))), &[1]);
    let position = b.add(
        &b.add(&start, &b.mul(&bins, &bin_size)),
        &b.div(&b.mul(&b.add(&samples, &half), &bin_size), &divisor),
    );

    let size = floats(&b.dim(x, 2 + axis as i64));
    let last = b.sub(&size, &one);
    let holds = |kind: &str, left: &str, right: &str| floats(&b.op(kind, &[left, right]));
    let is_inside = b.mul(
        &holds("GreaterOrEqual", &position, &b.float(-1.0)),
        &holds("LessOrEqual", &position, &size),
    );
    let weight = if spec.takes_max {
        b.mul(&is_inside, &holds("Less", &samples, &count))
    } else {
        b.div(&b.mul(&is_inside, &holds("Less", &slots, &count)), &divisor)
    };
    let clamped = b.op("Min", &[&b.op("Max", &[&position, &zero]), &last]);
    let low = b.op("Floor", &[&clamped]);
    let high = b.op("Min", &[&b.add(&low, &one), &last]);
    let share = b.sub(&clamped, &low);
    let taps = b.mul(&b.shape(&slots), &b.int(2));
    let interleaved = |pair: [String; 2]| {
        let pairs = b.concat_all(&pair.map(|part| b.unsqueeze(&part, &[3])), 3);
        b.reshape_to(&pairs, &[&b.dims(&pairs, 0, Some(2)), &taps])
    };
    [
        b.cast(&interleaved([low, high]), DType::Int64),
        interleaved([b.mul(&weight, &b.sub(&one, &share)), b.mul(&weight, &share)]),
    ]
}
