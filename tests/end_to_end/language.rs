//! Tests of packing a language model's weights: rotation, rounding block by block, and budgets.

use qat::{Batch, Dataset, Granularity, QuantType, QuantizeOptions, Quantized, SizeLimit};
use qat_graph::{DType, Model, Tensor, ValueInfo};

use crate::support::{Scratch, bytes, device, node, run, uniform};
use crate::transformers::{Style, VOCABULARY, WIDTH, texts, transformer};

const STYLES: [Style; 3] = [Style::Builder, Style::Spelled, Style::LayerNorm];

/// Quantizes in blocks of 32, with the options that `change` makes of that.
fn packed(
    float: &Model,
    data: Option<Batch>,
    change: impl FnOnce(&mut QuantizeOptions),
) -> qat::Result<Quantized> {
    let mut options = QuantizeOptions::default();
    options.granularity = Granularity::PerBlock(32);
    change(&mut options);
    let data = data.map_or_else(Dataset::none, Dataset::from);
    qat::quantize(&bytes(float), &data, &device(), &options)
}

fn model_of(quantized: &Quantized) -> Model {
    qat_onnx::from_bytes(&quantized.to_bytes().unwrap()).unwrap()
}

/// Returns the mean KL divergence from the float model, on texts that nothing was fitted on.
fn divergence(float: &Model, quantized: &Quantized) -> f32 {
    divergence_of(float, &model_of(quantized))
}

fn divergence_of(float: &Model, other: &Model) -> f32 {
    let log_chances = |model: &Model| {
        let mut logits = run(model, &texts(2, 99));
        for token in logits.chunks_mut(VOCABULARY) {
            let total = token.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            token.iter_mut().for_each(|logit| *logit -= total);
        }
        logits
    };
    let pairs = log_chances(float).into_iter().zip(log_chances(other));
    let terms = pairs.map(|(exact, ours)| exact.exp() * (exact - ours));
    terms.sum::<f32>() / 32.0
}

fn is_unrotated(quantized: &Quantized) -> bool {
    let mut notices = quantized.notices.iter();
    notices.any(|notice| notice.contains("without rotation"))
}

#[test]
fn rotating_and_rescaling_keep_the_function() {
    for style in STYLES {
        let float = transformer(style);
        // With all but one layer in float, hardly anything is rounded.
        for left_float in [&[][..], &["Gather", "/logits", "/[12].*", "/0.[dgkoq]*"]] {
            let quantized = packed(&float, Some(texts(8, 1)), |options| {
                options.weights = Some(QuantType::Int8);
                options.exclude = left_float.iter().map(|&glob| glob.into()).collect();
            });
            let quantized = quantized.unwrap();
            assert_eq!(is_unrotated(&quantized), style == Style::LayerNorm);
            let limit = if left_float.is_empty() { 2e-3 } else { 1e-4 };
            let found = divergence(&float, &quantized);
            assert!(found < limit, "{style:?} {left_float:?}: {found}");
        }
    }
}

#[test]
fn a_stream_that_anything_else_reads_is_not_rotated() {
    type Edit = fn(&mut Model);
    let changes: [(&str, Edit); 3] = [
        ("/1.first.sum", |model| {
            let mut hidden = model.graph.outputs[0].clone();
            hidden.name = "1.first.sum".into();
            hidden.shape = None;
            model.graph.outputs.push(hidden);
        }),
        ("Relu", |model| {
            insert_after_layer(model, "1.down = Relu made")
        }),
        ("Mul", |model| {
            insert_after_layer(model, "1.down = Mul made last.gain")
        }),
    ];
    for (obstacle, change) in changes {
        let mut float = transformer(Style::Spelled);
        change(&mut float);
        let eight_bits = |options: &mut QuantizeOptions| options.weights = Some(QuantType::Int8);
        let quantized = packed(&float, None, eight_bits).unwrap();
        let names_it =
            |notice: &String| notice.contains("without rotation") && notice.contains(obstacle);
        assert!(
            quantized.notices.iter().any(names_it),
            "{:?}",
            quantized.notices
        );
        assert!(divergence(&float, &quantized) < 1e-2, "{obstacle}");
    }
}

/// Renames the output of the layer `1.down` to `made`, and adds this node after it.
fn insert_after_layer(model: &mut Model, text: &str) {
    let nodes = &mut model.graph.nodes;
    let position = nodes.iter().position(|own| own.name == "/1.down").unwrap();
    nodes[position].outputs[0] = "made".into();
    nodes.insert(position + 1, node(text));
}

#[test]
fn rotation_and_compensation_each_lower_the_divergence_even_without_data() {
    let float = transformer(Style::Spelled);
    let mut blocked = float.clone();
    let ones = Tensor::from_f32(&[WIDTH], vec![1.0; WIDTH]);
    blocked.graph.set_constant("ones", ones);
    insert_after_layer(&mut blocked, "1.down = Mul made ones");
    let [compensated, rotated] =
        [&blocked, &float].map(|model| divergence(&float, &packed(model, None, |_| {}).unwrap()));

    // Random tokens are not enough for a model with a further input, so it gets nearest levels.
    let mut needy = blocked;
    needy.graph.initializers.shift_remove("ones");
    let input = ValueInfo::fixed("ones", DType::Float32, &[WIDTH]);
    needy.graph.inputs.push(input);
    let mut result = model_of(&packed(&needy, None, |_| {}).unwrap());
    result.graph.inputs.pop();
    let ones = Tensor::from_f32(&[WIDTH], vec![1.0; WIDTH]);
    result.graph.set_constant("ones", ones);
    let nearest = divergence_of(&float, &result);
    assert!(
        rotated < compensated && compensated < 0.5 * nearest,
        "{rotated} {compensated} {nearest}"
    );
}

#[test]
fn a_tied_table_is_stored_once() {
    for (style, tables) in STYLES.into_iter().zip([1, 2, 1]) {
        let model = model_of(&packed(&transformer(style), None, |_| {}).unwrap());
        let constants = model.graph.initializers.values();
        let large = constants.filter(|own| own.tensor.bytes().len() >= VOCABULARY * WIDTH / 2);
        assert_eq!(large.count(), tables, "{style:?}");
        let has = |kind| model.graph.nodes.iter().any(|node| node.is(kind));
        assert!(has("com.microsoft.GatherBlockQuantized") && has("com.microsoft.MatMulNBits"));
    }
}

#[test]
fn a_tied_table_is_stored_once_beside_quantized_activations_too() {
    let mut float = transformer(Style::LayerNorm);
    float.graph.initializers.shift_remove("head.weight");
    float
        .graph
        .nodes
        .insert(0, node("head.weight = Transpose table"));
    // A tied lookup has the range of its layer, so only full ranges compare.
    let per_channel = |options: &mut QuantizeOptions| {
        options.granularity = Granularity::PerChannel;
        options.full_range = true;
    };
    let quantized = packed(&float, Some(texts(64, 1)), per_channel).unwrap();
    let model = model_of(&quantized);
    let constants = model.graph.initializers.values();
    let large = constants.filter(|own| own.tensor.len() == VOCABULARY * WIDTH);
    assert_eq!(large.count(), 1);
    let untied = packed(
        &transformer(Style::LayerNorm),
        Some(texts(64, 1)),
        per_channel,
    )
    .unwrap();
    let [tied, untied] = [quantized, untied].map(|own| divergence(&float, &own));
    // The levels are compensated for the layer, which costs the lookup a little.
    assert!(tied < 2.0 * untied, "{tied} {untied}");
}

#[test]
fn every_type_is_packed_and_more_bits_err_less() {
    use QuantType::{Int2, Int4, Int8, UInt2, UInt4, UInt8};
    let float = transformer(Style::Builder);
    for types in [[Int2, Int4, Int8], [UInt2, UInt4, UInt8]] {
        let errors = types.map(|weights| {
            let quantized = packed(&float, None, |options| options.weights = Some(weights));
            divergence(&float, &quantized.unwrap())
        });
        assert!(
            errors[0] > 4.0 * errors[1] && errors[1] > 20.0 * errors[2],
            "{errors:?}"
        );
    }
}

#[test]
fn a_budget_mixes_widths_and_is_used() {
    let float = transformer(Style::Builder);
    let mut last_error = f32::INFINITY;
    for limit in [95_000, 120_000, 150_000] {
        let quantized = packed(&float, Some(texts(32, 1)), |options| {
            options.max_size = Some(SizeLimit::Bytes(limit));
        });
        let quantized = quantized.unwrap();
        let size = quantized.to_bytes().unwrap().len() as u64;
        assert!(
            (limit * 9 / 10..=limit).contains(&size),
            "{size} of {limit}"
        );
        let error = divergence(&float, &quantized);
        assert!(error < last_error, "{error} at {limit}");
        last_error = error;
    }
    let too_small = packed(&float, None, |options| {
        options.max_size = Some(SizeLimit::Share(0.05))
    });
    assert!(
        too_small
            .unwrap_err()
            .to_string()
            .contains("the smallest model")
    );
}

#[test]
fn a_genai_folder_gets_blocks_unasked_and_needs_no_data() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("float")).unwrap();
    scratch.write("float/model.onnx", bytes(&transformer(Style::Builder)));
    let config = serde_json::json!({"model": {"decoder": {"filename": "model.onnx"}}});
    scratch.write("float/genai_config.json", config.to_string());
    scratch.write(
        "float/tokenizer.json",
        crate::model_folders::tokenizer(VOCABULARY),
    );
    texts(4, 1).save_npz(scratch.path("texts.npz")).unwrap();
    let said = scratch.succeeds("qat quantize float --out out");
    assert!(said.contains("16 of 16 layers"), "{said}");
    let model = qat_onnx::read(&scratch.path("out/model.onnx")).unwrap();
    let products = model
        .graph
        .nodes
        .iter()
        .filter(|node| node.op_type == "MatMulNBits");
    let sizes = |node: &qat_graph::Node| ["bits", "block_size"].map(|name| node.int(name));
    assert!(
        products
            .map(sizes)
            .all(|sizes| sizes == [Some(8), Some(32)])
    );

    let scored = scratch.json("qat quantize float --eval-data texts.npz --out scored --json");
    assert!(
        scored["quantized"]["evaluation"]["agreement"].as_f64() > Some(0.9),
        "{scored}"
    );
}

#[test]
fn without_data_only_weights_can_be_quantized() {
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(&crate::float_models::cnn()));
    scratch.fails(
        "qat quantize float.onnx --out out.onnx",
        &["--data", "--activations none"],
    );
    for weights in ["int8", "int2"] {
        let flags = format!("--activations none --weights {weights}");
        let said = scratch.succeeds(&format!("qat quantize float.onnx --out out.onnx {flags}"));
        assert!(said.contains("3 of 3 layers and 0 activations"), "{said}");
    }
}

#[test]
fn a_weight_that_is_not_finite_is_named() {
    let mut float = transformer(Style::Builder);
    let broken = Tensor::from_f32(&[WIDTH, WIDTH], vec![f32::NAN; WIDTH * WIDTH]);
    float.graph.set_constant("1.out.weight", broken);
    for data in [None, Some(texts(2, 1))] {
        let message = packed(&float, data, |_| {}).unwrap_err().to_string();
        assert!(message.contains("'1.out.weight' holds NaN"), "{message}");
    }
}

#[test]
fn a_packed_model_is_rounded_again_from_its_float_model_and_keeps_its_graph() {
    // Nothing in this one is rotated, so its weights are those of the float model.
    let mut float = transformer(Style::LayerNorm);
    float
        .graph
        .set_constant("head.weight", uniform(&[WIDTH, VOCABULARY], 0.3, 7));
    // Noise in one weight stands for another tool's careless rounding.
    let mut noisy = float.clone();
    let weight = float.graph.constant("0.up.weight").unwrap();
    let noise = uniform(weight.shape(), 0.1, 8).into_f32();
    let sums = Vec::from_iter(weight.to_f32().iter().zip(noise).map(|(a, b)| a + b));
    noisy
        .graph
        .set_constant("0.up.weight", Tensor::from_f32(weight.shape(), sums));
    let given = packed(&noisy, None, |options| {
        options.weights = Some(QuantType::UInt4);
        options.exclude = vec!["Gather".into(), "/logits".into()];
    });
    let given = model_of(&given.unwrap());
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(&float));
    scratch.write("given.onnx", bytes(&given));
    texts(80, 1).save_npz(scratch.path("texts.npz")).unwrap();
    let final_loss = |flags: &str| {
        let outcome = scratch.json(&format!(
            "qat finetune given.onnx --float-model float.onnx --data texts.npz --loss distill \
             --steps 1 --batch-size 2 --out out.onnx --overwrite --json{flags}"
        ));
        let result = qat_onnx::read(&scratch.path("out.onnx")).unwrap();
        assert!(result.graph.nodes == given.graph.nodes);
        outcome["trained"]["evaluation"]["loss"].as_f64().unwrap()
    };
    let [frozen, again] = [" --freeze 0.up*", ""].map(final_loss);
    assert!(again < 0.5 * frozen, "{again} {frozen}");
}

#[test]
fn an_input_with_an_outlier_is_kept_from_the_engines_rounding() {
    let mut float = transformer(Style::LayerNorm);
    let mut gain = vec![1.0; WIDTH];
    gain[5] = 2000.0;
    float
        .graph
        .set_constant("0.second.gain", Tensor::from_f32(&[WIDTH], gain));
    for name in ["0.gate.weight", "0.up.weight"] {
        let weight = float.graph.constant(name).unwrap();
        let mut values = weight.to_f32().into_owned();
        values[5 * weight.shape()[1]..][..weight.shape()[1]].fill(0.0);
        let weight = Tensor::from_f32(weight.shape(), values);
        float.graph.set_constant(name, weight);
    }
    let kept_float = |accuracy_level| {
        let quantized = packed(&float, Some(texts(16, 1)), |options| {
            options.weights = Some(QuantType::Int8);
            options.accuracy_level = accuracy_level;
        });
        let mut nodes = model_of(&quantized.unwrap()).graph.nodes;
        nodes.retain(|node| node.int("accuracy_level") == Some(1));
        Vec::from_iter(nodes.into_iter().map(|node| node.name))
    };
    assert_eq!(kept_float(None), ["/0.gate", "/0.up"]);
    assert!(kept_float(Some(4)).is_empty());
}

#[test]
fn scales_that_a_budget_stores_as_float16_train_and_stay_so() {
    let scratch = Scratch::new();
    scratch.write("float.onnx", bytes(&transformer(Style::Builder)));
    texts(80, 1).save_npz(scratch.path("texts.npz")).unwrap();
    let outcome = scratch.json(
        "qat finetune float.onnx --data texts.npz --loss distill --block-size 32 --max-size 95kB \
         --steps 8 --batch-size 8 --out out.onnx --json",
    );
    assert_eq!(outcome["improved"], true, "{outcome}");
    assert_eq!(outcome["trained"]["bytes"], outcome["quantized"]["bytes"]);
    let result = qat_onnx::read(&scratch.path("out.onnx")).unwrap();
    let scales = result.graph.constant("0.up.weight_scales").unwrap();
    assert_eq!(scales.dtype(), DType::Float16);
}
