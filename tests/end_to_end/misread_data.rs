//! Tests that data is read as its owner meant it, or refused with the cause.

use std::fs;

use image::{GrayImage, ImageBuffer, Luma, RgbImage};
use qat_graph::{DType, Extent, Model, Tensor, ValueInfo};
use serde_json::json;

use crate::support::{
    Scratch, batch, bytes, device, integers, model, node, noise, random, read_array, uniform,
    with_inputs,
};

/// The classes of [`classifier`] in its order, which is not the alphabet's.
const ANIMALS: [&str; 3] = ["cat", "fox", "dog"];
/// The same classes in alphabetical order.
const SORTED: [&str; 3] = ["cat", "dog", "fox"];

/// Returns a folder with this model as `m.onnx`.
fn scratch_with(model: &Model) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("m.onnx", bytes(model));
    scratch
}

/// Writes a file, and creates the folders above it.
fn write_nested(scratch: &Scratch, name: &str, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(scratch.path(name).parent().unwrap()).unwrap();
    scratch.write(name, contents);
}

/// Returns the identity matrix times `scale`.
fn scaled_identity(size: usize, scale: f32) -> Tensor {
    Tensor::from_f32(
        &[size, size],
        (0..size * size)
            .map(|at| if at % (size + 1) == 0 { scale } else { 0.0 })
            .collect(),
    )
}

/// Builds a classifier that predicts the index of the largest of its three features.
fn classifier() -> Model {
    model(
        &[3],
        &[("w", scaled_identity(3, 5.0))],
        [node("y = MatMul x w")],
    )
}

/// Returns a CSV table for [`classifier`], whose features are `a`, `b` and `c`. It has these
/// `columns`, and 20 rows of each of `classes`, labelled with their `names`.
fn table(columns: [&str; 3], names: [&str; 3], classes: &[usize]) -> String {
    let row = |&class: &usize| {
        let cells = columns.map(|name| {
            if name.eq_ignore_ascii_case(["a", "b", "c"][class]) {
                "1.5"
            } else {
                "0"
            }
        });
        format!("{},{}\n", cells.join(","), names[class])
    };
    format!(
        "{},label\n{}",
        columns.join(","),
        classes.iter().map(row).collect::<String>().repeat(20)
    )
}

/// Returns the accuracy that `qat eval` reports with these arguments.
#[track_caller]
fn accuracy(scratch: &Scratch, arguments: &str) -> f64 {
    scratch.json(&format!("qat eval {arguments} --json"))["accuracy"]
        .as_f64()
        .unwrap()
}

/// Returns the output `y` of `qat run` with these arguments.
#[track_caller]
fn outputs(scratch: &Scratch, arguments: &str) -> Vec<f32> {
    scratch.succeeds(&format!("qat run {arguments} --out y.npz"));
    read_array(&scratch.path("y.npz"), "y").into_f32()
}

/// Builds a model that returns its input, which shows how the data was read.
fn identity(sample: &[usize]) -> Model {
    model(sample, &[], [node("y = Identity x")])
}

// Classes and columns

#[test]
fn an_order_of_classes_that_the_model_contradicts_stops_each_command_and_names_the_right_one() {
    let scratch = scratch_with(&classifier());
    scratch.write("d.csv", table(["a", "b", "c"], ANIMALS, &[0, 1, 2]));
    // Calibration needs no labels, and must not store the wrong order.
    scratch.succeeds("qat quantize m.onnx --data d.csv --out q.onnx");
    scratch.succeeds("qat-gen q.onnx --out a");
    for command in [
        "eval m.onnx",
        "eval q.onnx",
        "eval a",
        "train a",
        "finetune m.onnx --out o.onnx",
    ] {
        scratch.fails(
            &format!("qat {command} --data d.csv"),
            &["d.csv", "another order", "--classes 'cat,fox,dog'"],
        );
    }
    assert_eq!(
        accuracy(&scratch, "m.onnx --data d.csv --classes cat,fox,dog"),
        1.0
    );
    assert_eq!(
        accuracy(&scratch, "m.onnx --data d.csv --classes dog,cat,fox"),
        0.0
    );
    scratch.write(
        "numbers.csv",
        table(["a", "b", "c"], ["1", "2", "0"], &[0, 1, 2]),
    );
    assert_eq!(accuracy(&scratch, "m.onnx --data numbers.csv"), 0.0);
}

#[test]
fn an_order_that_too_few_samples_could_not_check_is_checked_later() {
    let scratch = scratch_with(&classifier());
    scratch.write(
        "few.csv",
        "a,b,c,label\n1.5,0,0,cat\n0,1.5,0,fox\n0,0,1.5,dog\n",
    );
    scratch.write("d.csv", table(["a", "b", "c"], ANIMALS, &[0, 1, 2]));
    scratch.succeeds("qat quantize m.onnx --data few.csv --out q.onnx");
    scratch.fails(
        "qat finetune q.onnx --data d.csv --out o.onnx",
        &["another order"],
    );
}

#[test]
fn exported_models_match_classes_and_columns_by_name_and_keep_their_own_metadata() {
    let mut float = classifier();
    let author = ("author".to_owned(), "Ada".to_owned());
    qat_onnx::set_metadata(&mut float, vec![author.clone()]).unwrap();
    let scratch = scratch_with(&float);
    scratch.write("train.csv", table(["a", "b", "c"], ANIMALS, &[0, 1, 2]));
    scratch.write(
        "test.csv",
        table(["C", "a", "b"], ["Cat", "fox", "dog"], &[0, 2]),
    );
    scratch.write("renamed.csv", table(["d", "b", "a"], ANIMALS, &[0, 1, 2]));
    scratch.write("sorted.csv", table(["a", "b", "c"], SORTED, &[0, 2]));
    scratch.fails(
        "qat eval m.onnx --data sorted.csv",
        &["has 3 classes", "names 2", "--classes"],
    );

    let data = "--data train.csv --classes cat,fox,dog";
    scratch.succeeds(&format!("qat quantize m.onnx {data} --out q.onnx"));
    scratch.succeeds(&format!(
        "qat finetune m.onnx {data} --steps 4 --lr 1e-4 --out tuned.onnx"
    ));
    scratch.succeeds("qat-gen m.onnx --out a");
    scratch.succeeds(&format!("qat train a {data} --steps 2"));
    scratch.succeeds("qat export a --out exported.onnx");
    scratch.succeeds("qat-gen q.onnx --out again");
    scratch.succeeds("qat train again --data test.csv --eval-data train.csv --steps 2");
    for name in ["q.onnx", "tuned.onnx", "exported.onnx", "a", "again"] {
        assert_eq!(
            accuracy(&scratch, &format!("{name} --data test.csv")),
            1.0,
            "{name}"
        );
        scratch.fails(
            &format!("qat eval {name} --data renamed.csv"),
            &["lacks 'c'", "--no-model-config"],
        );
    }
    for name in ["q.onnx", "tuned.onnx", "exported.onnx"] {
        assert!(
            qat_onnx::read_metadata(&scratch.path(name))
                .unwrap()
                .contains(&author),
            "{name}"
        );
    }
    let opened_alone = qat::Dataset::open(scratch.path("test.csv")).unwrap();
    let scores = qat::evaluate(
        scratch.path("tuned.onnx"),
        &opened_alone,
        &device(),
        &Default::default(),
    )
    .unwrap();
    assert_eq!(scores.accuracy, Some(1.0));
}

#[test]
fn id2label_holds_from_above_an_onnx_folder_and_after_the_model_has_moved() {
    let scratch = Scratch::new();
    write_nested(&scratch, "hub/onnx/model.onnx", bytes(&classifier()));
    scratch.write(
        "hub/config.json",
        json!({"id2label": {"0": "CAT", "1": "FOX", "2": "DOG"}}).to_string(),
    );
    scratch.write("d.csv", table(["a", "b", "c"], ANIMALS, &[1, 2]));
    scratch.succeeds("qat-gen hub/onnx/model.onnx --out a");
    scratch.succeeds("qat export a --out moved.onnx");
    for name in ["hub/onnx/model.onnx", "a", "moved.onnx"] {
        assert_eq!(
            accuracy(&scratch, &format!("{name} --data d.csv")),
            1.0,
            "{name}"
        );
    }
    scratch.write(
        "other.csv",
        table(["a", "b", "c"], ["cat", "vixen", "dog"], &[0, 1, 2]),
    );
    scratch.fails(
        "qat eval a --data other.csv",
        &["line 3", "'vixen'", "id2label", "--classes"],
    );
    scratch.succeeds("qat run moved.onnx --data other.csv --out y.npz");
    scratch.write(
        "hub/config.json",
        json!({"id2label": {"1": "fox", "2": "dog"}}).to_string(),
    );
    assert_eq!(accuracy(&scratch, "hub/onnx/model.onnx --data d.csv"), 1.0);
}

#[test]
fn a_feature_of_whole_numbers_is_not_taken_for_a_target() {
    let weight = Tensor::from_f32(&[2, 1], vec![1.0, 2.0]);
    let scratch = scratch_with(&model(&[2], &[("w", weight)], [node("y = MatMul x w")]));
    scratch.write("rooms.csv", "rooms,area,price\n3,0.5,4.0\n2,1.25,4.5\n");
    scratch.write(
        "garden.csv",
        format!("price,area,garden\n{}", "0.5,0.5,0\n2.5,0.5,1\n".repeat(20)),
    );
    for command in [
        "eval m.onnx",
        "finetune m.onnx --loss mse --out o.onnx",
        "run m.onnx --out y.npz",
    ] {
        scratch.fails(
            &format!("qat {command} --data rooms.csv"),
            &["'rooms'", "--label-column"],
        );
    }
    scratch.fails(
        "qat finetune m.onnx --data garden.csv --out o.onnx",
        &["'garden'", "--label-column"],
    );
    assert_eq!(
        outputs(&scratch, "m.onnx --data rooms.csv --label-column price"),
        [4.0, 4.5]
    );
}

#[test]
fn a_bad_cell_or_label_is_named_by_its_line_whatever_the_command() {
    let scratch = scratch_with(&classifier());
    let good = table(["a", "b", "c"], ["0", "1", "2"], &[0, 1, 2]);
    for (row, cause) in [
        ("1.5,0,0,", "'label'"),
        ("1.5,n/a,0,1", "'n/a'"),
        ("1.5,0,0,7", "out of range"),
    ] {
        scratch.write("d.csv", format!("{good}{row}\n"));
        for command in ["eval m.onnx", "finetune m.onnx --out o.onnx"] {
            scratch.fails(
                &format!("qat {command} --data d.csv"),
                &["d.csv", "62", "line", cause],
            );
        }
    }
}

// Arrays

#[test]
fn a_sample_that_is_not_finite_is_named_by_its_number_in_the_file_before_the_first_step() {
    let scratch = Scratch::generated();
    for bad in [3, 41, 70] {
        let mut features = uniform(&[96, 32], 1.0, 1).into_f32();
        features[bad * 32 + 5] = f32::NAN;
        let labels = Tensor::vector(&(0..96).map(|row| row % 10).collect::<Vec<_>>());
        let arrays = batch(&[
            ("input", Tensor::from_f32(&[96, 32], features)),
            ("labels", labels),
        ]);
        arrays.save_npz(scratch.path("d.npz")).unwrap();
        let named = format!("sample {bad} of 'input' holds NaN");
        for command in [
            "train a --steps 2 --batch-size 4",
            "eval a",
            "finetune model.onnx --out o.onnx",
        ] {
            scratch.fails(&format!("qat {command} --data d.npz"), &[&named]);
        }
    }
}

#[test]
fn labels_that_repeat_a_language_models_input_are_shifted() {
    let constants = [
        ("table", uniform(&[12, 8], 1.0, 1)),
        ("w", uniform(&[8, 12], 1.0, 2)),
    ];
    let ids = ValueInfo::new("x", DType::Int64, [Extent::Unknown, Extent::Unknown]);
    let nodes = [node("e = Gather table x"), node("y = MatMul e w")];
    let scratch = scratch_with(&with_inputs(model(&[], &constants, nodes), [ids]));
    let scores = |labels: [i64; 8]| {
        let ids = integers(DType::Int64, &[2, 4], &[1, 2, 3, 4, 7, 5, 0, 0]);
        let arrays = batch(&[
            ("x", ids),
            ("labels", integers(DType::Int64, &[2, 4], &labels)),
        ]);
        arrays.save_npz(scratch.path("d.npz")).unwrap();
        scratch.json("qat eval m.onnx --data d.npz --json")
    };
    assert_eq!(
        scores([1, 2, 3, 4, 7, 5, -100, -100]),
        scores([2, 3, 4, -100, 5, -100, -100, -100])
    );
}

#[test]
fn images_in_an_array_of_bytes_need_their_range_as_a_folder_does() {
    let scratch = scratch_with(&identity(&[1, 2, 3]));
    let pixels = qat::Batch::new()
        .with("x", &[1, 1, 2, 3], &[0_u8, 51, 255, 255, 0, 51])
        .unwrap();
    pixels.save_npz(scratch.path("d.npz")).unwrap();
    scratch.fails(
        "qat run m.onnx --data d.npz --out y.npz",
        &["'x'", "--pixel-range"],
    );
    assert_eq!(
        outputs(&scratch, "m.onnx --data d.npz --pixel-range 0..1"),
        [0.0, 0.2, 1.0, 1.0, 0.0, 0.2]
    );
    assert_eq!(
        outputs(&scratch, "m.onnx --data d.npz --pixel-range 0..255"),
        [0.0, 51.0, 255.0, 255.0, 0.0, 51.0]
    );
    let floats = batch(&[("x", noise(&[1, 1, 2, 3]))])
        .with("labels", &[1], &[1_u8])
        .unwrap();
    floats.save_npz(scratch.path("d.npz")).unwrap();
    scratch.fails(
        "qat run m.onnx --data d.npz --pixel-range 0..1 --out o.npz",
        &["--pixel-range is for images"],
    );
}

#[test]
fn a_model_with_thousands_of_inputs_reads_each_by_its_name() {
    const COUNT: usize = 3000;
    let names: Vec<String> = (0..COUNT).map(|number| format!("column{number}")).collect();
    let inputs = names
        .iter()
        .map(|name| ValueInfo::new(name, DType::Float32, [Extent::Unknown, Extent::Fixed(1)]));
    let nodes = [
        node(&format!("x = Concat {}", names.join(" "))).with("axis", 1),
        node("y = MatMul x w"),
    ];
    let first_and_last = (0..2 * COUNT)
        .map(|at| f32::from(at == 0 || at == 2 * COUNT - 1))
        .collect();
    let weight = Tensor::from_f32(&[COUNT, 2], first_and_last);
    let scratch = scratch_with(&with_inputs(model(&[], &[("w", weight)], nodes), inputs));
    let header: Vec<&str> = names.iter().rev().map(String::as_str).collect();
    let cells: Vec<String> = (0..COUNT)
        .rev()
        .map(|number| format!("{number}.5"))
        .collect();
    scratch.write(
        "d.csv",
        format!("{}\n{}\n", header.join(","), cells.join(",")),
    );
    assert_eq!(outputs(&scratch, "m.onnx --data d.csv"), [0.5, 2999.5]);
    assert!(
        scratch
            .succeeds("qat-gen m.onnx --out a")
            .contains("column2999")
    );
}

// Images

/// Encodes an image as a file of this format.
fn encoded(image: impl Into<image::DynamicImage>, format: image::ImageFormat) -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Returns a 2 × 2 PNG file of one colour.
fn plain_png(colour: [u8; 3]) -> Vec<u8> {
    encoded(
        RgbImage::from_pixel(2, 2, colour.into()),
        image::ImageFormat::Png,
    )
}

/// Builds a classifier that tells red images from green ones.
fn colour_classifier() -> Model {
    let weight = Tensor::from_f32(&[3, 2], vec![4.0, -4.0, -4.0, 4.0, 0.1, 0.2]);
    model(
        &[3, 2, 2],
        &[("w", weight)],
        ["p = GlobalAveragePool x", "f = Flatten p", "y = MatMul f w"].map(node),
    )
}

/// Writes six red images to the subfolder `ants`, and six green ones to `bees`.
fn write_ants_and_bees(scratch: &Scratch, folder: &str) {
    for number in 0..6 {
        write_nested(
            scratch,
            &format!("{folder}/ants/{number}.png"),
            plain_png([255, 0, 0]),
        );
        write_nested(
            scratch,
            &format!("{folder}/bees/{number}.png"),
            plain_png([0, 255, 0]),
        );
    }
}

#[test]
fn the_parts_of_a_data_set_are_not_classes() {
    let scratch = scratch_with(&colour_classifier());
    write_ants_and_bees(&scratch, "images/train");
    write_ants_and_bees(&scratch, "images/val");
    let flags = "--data images --pixel-range 0..1";
    scratch.fails(
        &format!("qat finetune m.onnx {flags} --out o.onnx"),
        &["'train', 'val'", "images/train"],
    );
    scratch.succeeds(&format!("qat quantize m.onnx {flags} --out q.onnx"));
    assert_eq!(accuracy(&scratch, "q.onnx --data images/val"), 1.0);
}

#[test]
fn a_bad_image_is_found_before_the_first_step_and_a_changed_one_on_resuming() {
    let scratch = scratch_with(&colour_classifier());
    write_ants_and_bees(&scratch, "images");
    scratch.succeeds("qat-gen m.onnx --out a");
    let train = "qat train a --data images --pixel-range 0..1 --batch-size 2 \
        --no-shuffle --schedule constant --resume";
    let whole = scratch.read("images/bees/5.png");
    for damaged in [&whole[..0], &whole[..whole.len() - 20]] {
        scratch.write("images/bees/5.png", damaged);
        scratch.fails(&format!("{train} --steps 2"), &["images/bees/5.png"]);
    }
    scratch.write("images/bees/5.png", &whole);
    scratch.succeeds(&format!("{train} --steps 2"));
    let of_same_size = (1..=255)
        .map(|green| plain_png([0, green, 0]))
        .find(|file| file.len() == whole.len() && *file != whole);
    scratch.write("images/bees/5.png", of_same_size.unwrap());
    scratch.fails(&format!("{train} --steps 4"), &["checksum of the images"]);
    scratch.write("images/bees/5.png", &whole);
    scratch.succeeds(&format!("{train} --steps 4"));
}

#[test]
fn a_preprocessor_config_sizes_and_normalizes_images_also_after_qat_gen() {
    let weight = scaled_identity(2, 1.0);
    let scratch = Scratch::new();
    write_nested(
        &scratch,
        "hub/m.onnx",
        bytes(&model(
            &[1, 2, 2],
            &[("w", weight)],
            [node("y = MatMul x w")],
        )),
    );
    let config = json!({"size": {"shortest_edge": 4}, "crop_size": 2, "resample": 3, "image_mean": 0.5, "image_std": 0.25});
    scratch.write("hub/preprocessor_config.json", config.to_string());
    let squares = GrayImage::from_fn(8, 8, |x, y| [(3 * x * x + y * y) as u8].into());
    write_nested(
        &scratch,
        "images/0.png",
        encoded(squares, image::ImageFormat::Png),
    );

    let flags = "--no-model-config --resize 4 --pixel-range 0..1 --mean 0.5 --std 0.25";
    let by_flags = |filter| {
        outputs(
            &scratch,
            &format!("hub/m.onnx --data images {flags} --interpolation {filter}"),
        )
    };
    let bicubic = by_flags("bicubic");
    assert_ne!(bicubic, by_flags("bilinear"));
    scratch.succeeds("qat-gen hub/m.onnx --out a --loss mse");
    scratch.succeeds("qat export a --out moved.onnx");
    for arguments in ["hub/m.onnx", "hub/m.onnx --pixel-range 0..1", "moved.onnx"] {
        assert_eq!(
            outputs(&scratch, &format!("{arguments} --data images")),
            bicubic,
            "{arguments}"
        );
    }
    scratch.fails(
        "qat run hub/m.onnx --data images --pixel-range 0..255 --out o.npz",
        &["preprocessor_config", "--mean"],
    );
}

#[test]
fn a_16_bit_image_keeps_its_levels() {
    let scratch = scratch_with(&identity(&[1, 1, 4]));
    let scan = ImageBuffer::<Luma<u16>, _>::from_raw(4, 1, vec![0, 1, 17, 4095]).unwrap();
    write_nested(
        &scratch,
        "images/scan.png",
        encoded(scan, image::ImageFormat::Png),
    );
    assert_eq!(
        outputs(&scratch, "m.onnx --data images --pixel-range 0..65535"),
        [0.0, 1.0, 17.0, 4095.0]
    );
}

#[test]
fn one_image_without_a_batch_axis_is_not_a_batch_of_grey_ones() {
    let channels_last = model(&[], &[("w", noise(&[3, 2]))], [node("y = MatMul x w")]);
    let constants = [("first", Tensor::vector(&[0])), ("w", noise(&[2, 3, 1, 1]))];
    let channels_first = model(
        &[],
        &constants,
        ["one = Unsqueeze x first", "y = Conv one w"].map(node),
    );
    for (graph, shape) in [(channels_last, [2, 2, 3]), (channels_first, [3, 2, 2])] {
        let scratch = scratch_with(&with_inputs(
            graph,
            [ValueInfo::fixed("x", DType::Float32, &shape)],
        ));
        write_ants_and_bees(&scratch, "images");
        scratch.succeeds("qat run m.onnx --data images --pixel-range 0..1 --out y.npz");
        // Each image gives two channels of two by two.
        let all = read_array(&scratch.path("y.npz"), "y");
        assert_eq!(all.shape()[1..], [2, 2, 2]);
        let images = ["ants", "bees"].map(|class| fs::read_dir(scratch.path("images").join(class)));
        assert_eq!(
            all.shape()[0],
            images.into_iter().flatten().flatten().count()
        );
    }
}

// Texts

/// Returns a folder with a model that returns its token ids.
fn echo() -> Scratch {
    let ids = ValueInfo::new("x", DType::Int64, [Extent::Unknown, Extent::Unknown]);
    scratch_with(&with_inputs(
        model(&[], &[], [node("y = Cast x").with("to", 1)]),
        [ids],
    ))
}

/// Returns a `tokenizer.json` that numbers these words. The first is its unknown token.
fn word_tokenizer(words: &[&str], pre_tokenizer: serde_json::Value) -> serde_json::Value {
    let vocabulary: serde_json::Map<_, _> = (0..)
        .zip(words)
        .map(|(id, &word)| (word.into(), id.into()))
        .collect();
    let model = json!({"type": "WordLevel", "vocab": vocabulary, "unk_token": words[0]});
    json!({"version": "1.0", "pre_tokenizer": pre_tokenizer, "model": model})
}

#[test]
fn the_pad_token_and_the_limit_come_from_tokenizer_config_json() {
    let scratch = echo();
    let mut tokenizer = word_tokenizer(
        &["!", "good", "film", "<|endoftext|>"],
        json!({"type": "WhitespaceSplit"}),
    );
    tokenizer["truncation"] = json!({"max_length": 2, "stride": 0, "strategy": "LongestFirst"});
    write_nested(&scratch, "t/tokenizer.json", tokenizer.to_string());
    scratch.write("d.txt", "good\ngood good film film\n");
    let arguments = "m.onnx --data d.txt --tokenizer t/tokenizer.json";
    scratch.fails(
        &format!("qat run {arguments} --out y.npz"),
        &["'!'", "--pad-token"],
    );
    assert_eq!(
        outputs(&scratch, &format!("{arguments} --pad-token film")),
        [1.0, 2.0, 1.0, 1.0]
    );
    let config = json!({"pad_token": {"content": "<|endoftext|>"}, "model_max_length": 3, "padding_side": "left"});
    scratch.write("t/tokenizer_config.json", config.to_string());
    assert_eq!(outputs(&scratch, arguments), [3.0, 3.0, 1.0, 1.0, 1.0, 2.0]);
}

#[test]
fn the_first_of_a_list_of_words_has_its_space() {
    let scratch = echo();
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    scratch.write(
        "t.json",
        word_tokenizer(&["<pad>", "Ada", "ĠAda", "Ġleft"], byte_level).to_string(),
    );
    scratch.write(
        "d.jsonl",
        json!({"tokens": ["Ada", "left"], "ner_tags": [1, 0]}).to_string(),
    );
    assert_eq!(
        outputs(&scratch, "m.onnx --data d.jsonl --tokenizer t.json"),
        [2.0, 3.0]
    );
}

#[test]
fn a_line_that_is_tokenized_in_pieces_gives_the_tokens_of_the_whole() {
    let scratch = echo();
    let words = ["[PAD]", "a", "bb", "漢字", "dddddddd"];
    scratch.write(
        "t.json",
        word_tokenizer(&words, json!({"type": "Whitespace"})).to_string(),
    );
    let mut below = random(3);
    let ids: Vec<usize> = (0..20_000).map(|_| 1 + below(4)).collect();
    // A long stretch with no space must also be cut between two tokens.
    let spelled = ids
        .iter()
        .enumerate()
        .map(|(at, &id)| format!("{}{}", words[id], if at < 9000 { ' ' } else { '\t' }));
    scratch.write("d.txt", spelled.collect::<String>());
    let expected: Vec<f32> = ids.iter().map(|&id| id as f32).collect();
    assert!(
        outputs(
            &scratch,
            "m.onnx --data d.txt --tokenizer t.json --max-length 30000"
        ) == expected
    );
}
