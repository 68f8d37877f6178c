//! Folders of images.

use std::io::Cursor;

use anyhow::Result;
use image::{DynamicImage, GrayImage, ImageFormat, RgbImage, RgbaImage};
use qat_data::{DataOptions, Dataset, Feed, Order, Resize};
use qat_graph::{DType, Tensor};

use crate::{assert_error, folder, input, labels, names, options};

pub fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Returns a grey PNG in which each pixel is ten times its row plus its column.
pub fn ramp(height: u32, width: u32) -> Vec<u8> {
    encoded(
        GrayImage::from_fn(width, height, |x, y| [(10 * y + x) as u8].into()),
        ImageFormat::Png,
    )
}

/// Reads one image, for an input of this type and shape.
fn read(
    file: &[u8],
    dtype: DType,
    shape: &[usize],
    change: impl FnOnce(&mut DataOptions),
) -> Result<Vec<f32>> {
    let files = folder(&[("only/image.png", file)]);
    let mut given = options(|options| options.pixel_range = dtype.is_float().then_some([0.0, 1.0]));
    change(&mut given);
    let samples = Dataset::open_with(files.path(), &given)?.select(&[input("x", dtype, shape)])?;
    Ok(samples.whole()?.remove(0).into_f32())
}

#[test]
fn subfolders_are_classes_whatever_the_files_look_like() {
    let plain = RgbImage::from_pixel(2, 2, [51; 3].into());
    let jpeg = encoded(plain.clone(), ImageFormat::Jpeg);
    let deep = DynamicImage::from(plain).to_rgb16();
    let files = folder(&[
        ("dog/a.JPG", &jpeg),
        (
            "dog/more/b.jpeg",
            &encoded(GrayImage::from_pixel(2, 2, [51].into()), ImageFormat::Png),
        ),
        (
            "cat/c.PnG",
            &encoded(
                RgbaImage::from_pixel(5, 3, [51, 51, 51, 7].into()),
                ImageFormat::Png,
            ),
        ),
        ("cat/d.png", &encoded(deep, ImageFormat::Png)),
        ("cat/Thumbs.db", b"stray"),
        ("cat/._c.png", b"stray"),
        (".ipynb_checkpoints/e.jpg", &jpeg),
        ("__MACOSX/cat/e.jpg", b"stray"),
        ("preview.jpg", &jpeg),
    ]);
    let data = Dataset::open_with(
        files.path(),
        &options(|options| options.pixel_range = Some([0.0, 1.0])),
    )
    .unwrap();
    let whole = data
        .select(&[input("x", DType::Float32, &[3, 2, 2]), labels()])
        .unwrap()
        .whole()
        .unwrap();
    assert_eq!(
        whole,
        [
            Tensor::from_f32(&[4, 3, 2, 2], vec![0.2; 48]),
            Tensor::vector(&[0, 0, 1, 1])
        ]
    );
    let notices = data.notices().join("\n");
    assert!(
        notices.contains("skipped: 2, such as Thumbs.db") && notices.contains("'cat', 'dog'"),
        "{notices}"
    );

    let only_dogs = folder(&[("dog/a.jpg", &jpeg)]);
    assert_eq!(
        *data
            .open_alike(only_dogs.path())
            .unwrap()
            .select(&[labels()])
            .unwrap()
            .whole()
            .unwrap()[0]
            .to_i64(),
        [1]
    );
    let foxes = data
        .open_alike(folder(&[("fox/a.jpg", &jpeg)]).path())
        .unwrap();
    assert_error(
        foxes.select(&[labels()]),
        &["'fox' is not among 'cat', 'dog'"],
    );
}

#[test]
fn exif_rotation_is_applied() {
    let jpeg = encoded(
        GrayImage::from_fn(16, 8, |x, _| [if x < 8 { 255 } else { 0 }].into()),
        ImageFormat::Jpeg,
    );
    // Orientation 6: the left of the stored image is its top.
    let exif = b"\xff\xe1\x00\x22Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let pixels = read(
        &[&jpeg[..2], exif, &jpeg[2..]].concat(),
        DType::Float32,
        &[1, 16, 8],
        |_| {},
    )
    .unwrap();
    assert!(
        pixels[..64].iter().all(|&pixel| pixel > 0.98)
            && pixels[64..].iter().all(|&pixel| pixel < 0.02)
    );
}

#[test]
fn the_layout_and_the_channels_follow_the_model() {
    let two = encoded(
        RgbImage::from_raw(2, 1, vec![255, 0, 51, 0, 102, 0]).unwrap(),
        ImageFormat::Png,
    );
    assert_eq!(
        read(&two, DType::UInt8, &[3, 1, 2], |_| {}).unwrap(),
        [255.0, 0.0, 0.0, 102.0, 51.0, 0.0]
    );
    assert_eq!(
        read(&two, DType::UInt8, &[1, 2], |_| {}).unwrap(),
        [82.0, 60.0]
    );
    let square = encoded(
        RgbImage::from_pixel(2, 2, [255, 0, 51].into()),
        ImageFormat::Png,
    );
    let normalize = |options: &mut DataOptions| {
        options.mean = vec![0.5, 0.25, 0.2];
        options.std = vec![0.5];
    };
    assert_eq!(
        read(&square, DType::Float32, &[2, 2, 3], normalize).unwrap(),
        [1.0, -0.5, 0.0].repeat(4)
    );
}

#[test]
fn the_range_must_be_stated_and_the_order_of_the_channels_may_be() {
    let file = encoded(
        RgbImage::from_pixel(1, 1, [255, 0, 51].into()),
        ImageFormat::Png,
    );
    let pixel = |change: fn(&mut DataOptions)| read(&file, DType::Float32, &[3, 1, 1], change);
    assert_error(
        pixel(|options| options.pixel_range = None),
        &["`pixel_range`"],
    );
    assert_eq!(
        pixel(|options| options.pixel_range = Some([-5.0, 250.0])).unwrap(),
        [250.0, -5.0, 46.0]
    );
    let caffe = |options: &mut DataOptions| {
        options.pixel_range = Some([0.0, 255.0]);
        options.bgr = true;
        options.mean = vec![1.0, 2.0, 3.0];
    };
    assert_eq!(pixel(caffe).unwrap(), [50.0, -2.0, 252.0]);
}

#[test]
fn a_letterbox_keeps_the_whole_image() {
    let boxed = read(&ramp(1, 3), DType::UInt8, &[1, 3, 3], |options| {
        options.letterbox = Some(114)
    })
    .unwrap();
    assert_eq!(
        boxed,
        [114.0, 114.0, 114.0, 0.0, 1.0, 2.0, 114.0, 114.0, 114.0]
    );
}

#[test]
fn images_are_resized_and_cropped_at_their_centre() {
    let grey = |file: &[u8], shape: &[usize], change: fn(&mut DataOptions)| {
        read(file, DType::UInt8, shape, change).unwrap()
    };
    assert_eq!(
        grey(&ramp(2, 6), &[1, 2, 2], |_| {}),
        [2.0, 3.0, 12.0, 13.0]
    );
    assert_eq!(
        grey(&ramp(4, 4), &[1, 2, 2], |options| options.crop =
            Some([2, 2])),
        [11.0, 12.0, 21.0, 22.0]
    );
    assert_eq!(
        grey(&ramp(2, 2), &[1, 2, 4], |options| options.crop =
            Some([2, 4])),
        [0.0, 0.0, 1.0, 0.0, 0.0, 10.0, 11.0, 0.0]
    );
    // Halved, the middle pixels lie at the rows and columns 2.5 and 4.5.
    for resize in [
        |options: &mut DataOptions| options.resize = Some(Resize::ShorterSide(4)),
        |options: &mut DataOptions| options.resize = Some(Resize::Exact(4, 4)),
    ] {
        assert_eq!(
            grey(&ramp(8, 8), &[1, 2, 2], resize),
            [28.0, 30.0, 48.0, 50.0]
        );
    }
}

#[test]
fn flips_and_random_crops_follow_from_the_step_and_are_for_training_only() {
    let files = folder(&[("only/image.png", &ramp(1, 3))]);
    let augmented = options(|options| {
        options.crop = Some([1, 2]);
        options.flip = true;
        options.random_crop = Some(0);
    });
    let samples = Dataset::open_with(files.path(), &augmented)
        .unwrap()
        .select(&[input("x", DType::UInt8, &[1, 1, 2])])
        .unwrap();
    let epochs = |augments, steps: std::ops::Range<u64>| {
        let mut feed = Feed::new(
            &samples,
            Order {
                augments,
                ..Order::plain(1, 1)
            },
            steps.clone(),
        )
        .unwrap();
        steps
            .map(|_| feed.next_batch().unwrap()[0].tensors[0].bytes().to_vec())
            .collect::<Vec<_>>()
    };
    let mut seen = epochs(true, 0..40);
    assert_eq!(seen[25..], epochs(true, 25..40));
    seen.sort();
    seen.dedup();
    assert_eq!(seen, [[0, 1], [1, 0], [1, 2], [2, 1]]);
    assert_eq!(epochs(false, 0..9), vec![[0, 1]; 9]);
}

#[test]
fn what_is_ambiguous_or_damaged_is_named() {
    let image = ramp(2, 2);
    let x = input("x", DType::Float32, &[1, 2, 2]);
    let open = |files: &[(&str, &[u8])], classes: &[&str]| {
        let files = folder(files);
        let given = options(|options| {
            options.classes = names(classes);
            options.pixel_range = Some([0.0, 1.0]);
        });
        Dataset::open_with(files.path(), &given)?
            .select(&[x.clone(), labels()])?
            .whole()
    };
    let numbered: [(&str, &[u8]); 3] = [
        ("10/a.png", &image),
        ("9/a.png", &image),
        ("logs/a.txt", b""),
    ];
    assert_error(
        open(&numbered, &[]),
        &["'logs' holds no JPEG or PNG image", "`classes`"],
    );
    assert_error(
        open(&numbered[..2], &[]),
        &["named by numbers", "'10', '9'"],
    );
    assert_eq!(*open(&numbered, &["9", "10"]).unwrap()[1].to_i64(), [1, 0]);
    assert_error(
        open(&[("a.png", &image)], &[]),
        &["labels are needed", "subfolder"],
    );
    assert_error(
        open(&[("c/a.png", &image), ("x.npy", b"")], &[]),
        &["both arrays", "x.npy"],
    );
    assert_error(
        open(&[("c/a.png", &image), ("c/b.png", &image[..40])], &[]),
        &["cannot read the image", "b.png"],
    );

    assert_error(
        read(&image, DType::Float32, &[1, 2, 2], |options| {
            options.crop = Some([1, 1])
        }),
        &["1 by 1", "[batch, 1, 2, 2]"],
    );
    assert_error(
        read(&image, DType::Float32, &[1, 2, 2], |options| {
            options.mean = vec![0.5; 3]
        }),
        &["`mean` has 3 numbers", "1 channels"],
    );
    assert_error(
        read(&image, DType::UInt8, &[1, 2, 2], |options| {
            options.std = vec![0.5]
        }),
        &["uint8", "`std`"],
    );
    assert_error(
        read(&image, DType::Float32, &[1, 2, 2], |options| {
            options.std = vec![0.0]
        }),
        &["`std` is [0.0]"],
    );
    assert_error(
        read(&image, DType::Float32, &[5, 2, 2], |_| {}),
        &["1 or 3 channels"],
    );
    assert_error(
        read(&image, DType::Float32, &[1, 2, 2], |options| {
            options.resize = Some(Resize::ShorterSide(1 << 20))
        }),
        &["1048576 by 1048576"],
    );
    assert_error(
        crate::open_with(&[("a.csv", b"1,2")], |options| options.flip = true),
        &["a.csv", "`flip` is for images"],
    );
}

#[test]
fn a_jpeg_that_is_cut_short_is_refused_and_one_with_bytes_after_its_end_is_not() {
    let speckled = GrayImage::from_fn(32, 32, |x, y| [(x * x * 7 + y * 31) as u8].into());
    let jpeg = encoded(speckled, ImageFormat::Jpeg);
    // A comment that holds the marker of an image's end, as a thumbnail does.
    let jpeg = [&jpeg[..2], b"\xff\xfe\x00\x04\xff\xd9", &jpeg[2..]].concat();
    let pixels = |file: &[u8]| read(file, DType::UInt8, &[1, 32, 32], |_| {});
    assert_eq!(
        pixels(&[&jpeg[..], b"trailer"].concat()).unwrap(),
        pixels(&jpeg).unwrap()
    );
    for length in (8..jpeg.len()).step_by(37) {
        assert_error(pixels(&jpeg[..length]), &["image.png", "cut short"]);
    }
}

#[test]
fn many_images_are_not_skipped_in_silence() {
    let image = ramp(2, 2);
    let files = folder(&[
        ("a/0.png", &image),
        ("a/1.webp", b""),
        ("a/2.BMP", b""),
        ("a/3.tif", b""),
    ]);
    assert_error(Dataset::open(files.path()), &["3 of its images", "1.webp"]);
}

#[test]
fn a_train_among_other_vehicles_is_a_class() {
    let image = ramp(2, 2);
    let files = folder(&[("bus/0.png", &image), ("train/0.png", &image)]);
    assert_eq!(
        *Dataset::open(files.path())
            .unwrap()
            .select(&[labels()])
            .unwrap()
            .whole()
            .unwrap()[0]
            .to_i64(),
        [0, 1]
    );
}
