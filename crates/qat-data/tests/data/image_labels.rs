//! Images whose labels are in a table, or in masks.

use anyhow::Result;
use image::{GrayImage, ImageFormat, RgbImage};
use qat_data::{DataOptions, Dataset, Feed, Interpolation, Order};
use qat_graph::DType::{Float32, Int64, UInt8};
use qat_graph::{Tensor, ValueInfo};
use tempfile::TempDir;

use crate::images::{encoded, ramp};
use crate::{assert_error, folder_of, input, labels, options, runs};

/// Returns an image of one pixel.
fn dot(level: u8) -> Vec<u8> {
    encoded(
        GrayImage::from_pixel(1, 1, [level].into()),
        ImageFormat::Png,
    )
}

/// Writes a table, and into each of these folders the images 1 to 3. Those in the first have their
/// numbers as levels.
fn with_table(name: &str, text: &str, folders: &[&str]) -> TempDir {
    let mut files = vec![(name.to_owned(), text.into())];
    for (offset, folder) in (0..).step_by(10).zip(folders) {
        files.extend((1..=3).map(|at| (format!("{folder}{at}.png"), dot(offset + at))));
    }
    folder_of(files)
}

/// Returns the levels of the images, and their answers.
fn read(
    files: &TempDir,
    path: &str,
    answer: ValueInfo,
    change: impl FnOnce(&mut DataOptions),
) -> Result<[Vec<f32>; 2]> {
    let data = Dataset::open_with(&files.path().join(path), &options(change))?;
    let run = runs(&data, &[input("x", UInt8, &[1, 1, 1]), answer])?.remove(0);
    Ok([0, 1].map(|at| run[at].to_f32().into_owned()))
}

#[test]
fn a_table_labels_images_in_its_own_order() {
    let json = "{\"label\": 1, \"file_name\": \"3.png\"}\n{\"label\": 0, \"file_name\": \"1.png\"}";
    for (name, text, folders, path) in [
        (
            "metadata.csv",
            "file_name,label\n3.png,1\n1.png,0\n",
            &[""][..],
            "",
        ),
        ("ids.csv", "id,label\n3.0,1\n1.0,0\n", &[""], ""),
        ("metadata.jsonl", json, &[""], ""),
        (
            "labels.csv",
            "image;breed\r\n3;pug\r\n1;collie\r\n",
            &["images/"],
            "",
        ),
        (
            "no header.tsv",
            "3.png\t1\n1.png\t0\n",
            &[""],
            "no header.tsv",
        ),
        (
            "a.csv",
            ",y,path\n1,1,in\\3.png\n2,0,in\\1.png\n",
            &["in/", ""],
            "a.csv",
        ),
        (
            "trainLabels.csv",
            "id,label\n3,dog\n1,cat\n",
            &["train/train/", "test/"],
            "trainLabels.csv",
        ),
    ] {
        let found = read(&with_table(name, text, folders), path, labels(), |_| {});
        assert_eq!(found.unwrap(), [[3.0, 1.0], [1.0, 0.0]], "{name}");
    }
}

#[test]
fn a_table_gives_targets_and_weights_and_is_read_alike_later() {
    let text = "id,age,fold,sample_weight\n1,0.5,0,2\n2,7,1,3\n";
    let files = with_table("t.csv", text, &[""]);
    let path = files.path().join("t.csv");
    let given = options(|options| options.label_columns = vec!["age".into()]);
    let first = Dataset::open_with(&path, &given).unwrap();
    let data = Dataset::open_for(&path, &options(|_| {}), &first.model_config()).unwrap();
    let inputs = [
        input("x", UInt8, &[1, 1, 1]),
        input("target", Float32, &[1]),
    ];
    assert_eq!(data.answers(&inputs[..1], ""), Some("target"));
    assert_eq!(*runs(&data, &inputs).unwrap()[0][1].to_f32(), [0.5, 7.0]);
    let weights = data.sample_weights(&data.select(&inputs).unwrap()).unwrap();
    assert_eq!(weights.unwrap(), [2.0, 3.0]);
}

#[test]
fn a_table_that_leaves_doubt_is_refused() {
    for (text, folders, said) in [
        (
            "id,label\n1,0\n2,1\n4,0\n",
            &[""][..],
            &["line 4 names '4'", "no such"][..],
        ),
        ("id,label\n1,0\n2,1\n", &["a/", "b/"], &["'a', 'b'"]),
        (
            "id,label\n1,0\n2,1\n1,1\n",
            &[""],
            &["lines 2 and 4", "1.png"],
        ),
        (
            "id,kind,fold\n1,0,1\n2,1,0\n",
            &[""],
            &["'kind', 'fold'", "`label_column`"],
        ),
        ("id,label\n1,0\n2,1\n3,\n", &[""], &["line 4", "'label'"]),
    ] {
        let files = with_table("t.csv", text, folders);
        assert_error(read(&files, "t.csv", labels(), |_| {}), said);
    }
}

#[test]
fn captions_are_no_labels_and_a_skipped_column_names_no_images() {
    let captions = with_table(
        "metadata.csv",
        "file_name,text\n1.png,A red car\n2.png,Two dogs\n",
        &[""],
    );
    assert_eq!(
        Dataset::open(captions.path()).unwrap().answers(&[], ""),
        None
    );

    let files = with_table("t.csv", "id,width,label\n1,0.5,0\n2,1.5,1\n", &["images/"]);
    let given = options(|options| options.skip_columns = vec!["id".into()]);
    let data = Dataset::open_with(&files.path().join("t.csv"), &given).unwrap();
    let features = runs(&data, &[input("x", Float32, &[1])]).unwrap();
    assert_eq!(*features[0][0].to_f32(), [0.5, 1.5]);
}

/// Each mask is its own image, so the two must stay equal, and padding must be ignored.
#[test]
fn masks_are_resized_cropped_and_flipped_with_their_images() {
    let pair = |at| [format!("images/{at}.png"), format!("masks/{at}_mask.png")];
    let files = folder_of((0..8).flat_map(pair).map(|name| (name, ramp(9, 12))));
    let given = options(|options| {
        options.resize = Some(qat_data::Resize::Exact(3, 4));
        options.interpolation = Some(Interpolation::Nearest);
        options.flip = true;
        options.random_crop = Some(1);
    });
    let data = Dataset::open_with(files.path(), &given).unwrap();
    let inputs = [
        input("x", UInt8, &[1, 3, 4]),
        input("labels", Int64, &[3, 4]),
    ];
    let order = Order {
        augments: true,
        ..Order::plain(8, 8)
    };
    let mut feed = Feed::new(&data.select(&inputs).unwrap(), order, 0..1).unwrap();
    let run = feed.next_batch().unwrap().remove(0).tensors;
    let ignoring_black = |level: &i64| if *level == 0 { -100 } else { *level };
    let wanted = Vec::from_iter(run[0].to_i64().iter().map(ignoring_black));
    assert_eq!(*run[1].to_i64(), wanted);
    assert!(wanted.contains(&-100) && wanted.windows(2).any(|two| two[0] == two[1] + 3));
}

/// Reads the mask of an image of 1 by 4 pixels.
fn read_mask(name: &str, mask: Vec<u8>, answer: ValueInfo) -> Result<Tensor> {
    let files = folder_of([("JPEGImages/a.png", ramp(1, 4)), (name, mask)]);
    let data = Dataset::open(files.path())?;
    Ok(runs(&data, &[input("x", UInt8, &[1, 1, 4]), answer])?
        .remove(0)
        .remove(1))
}

#[test]
fn a_masks_classes_are_its_indices_or_levels() {
    let mut indexed = Vec::new();
    let mut encoder = png::Encoder::new(&mut indexed, 4, 1);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_depth(png::BitDepth::Two);
    encoder.set_palette(vec![9; 12]);
    encoder
        .write_header()
        .unwrap()
        .write_image_data(&[0b11_00_10_01])
        .unwrap();
    let classes = |width| input("labels", Int64, &[1, width]);
    let found = read_mask("SegmentationClass/a.png", indexed.clone(), classes(4));
    assert_eq!(*found.unwrap().to_i64(), [3, 0, 2, 1]);
    let halved = read_mask("masks/a.png", indexed, classes(2));
    assert_eq!(*halved.unwrap().to_i64(), [0, 1]);

    let binary = GrayImage::from_raw(4, 1, vec![0, 255, 255, 0]).unwrap();
    let target = || input("target", Float32, &[1, 1, 4]);
    let found = read_mask("masks/a.png", encoded(binary, ImageFormat::Png), target());
    assert_eq!(*found.unwrap().to_f32(), [0.0, 1.0, 1.0, 0.0]);

    let red = encoded(
        RgbImage::from_pixel(4, 1, [9, 0, 0].into()),
        ImageFormat::Png,
    );
    assert_error(
        read_mask("masks/a.png", red, classes(4)),
        &["a.png", "palette"],
    );
    assert_error(
        read_mask("masks/a.png", ramp(1, 4), target()),
        &["the level 2"],
    );
    assert_error(
        read_mask("masks/a.png", ramp(2, 4), classes(4)),
        &["2 by 4", "1 by 4"],
    );
    assert_error(
        read_mask("masks/b.png", ramp(1, 4), classes(4)),
        &["a.png has no mask"],
    );
}
