//! A file for each sample.

use qat_data::Dataset;
use qat_graph::DType::Float32;
use qat_graph::{Tensor, ValueInfo};

use crate::arrays::{npy, npz};
use crate::{assert_error, declared, folder_of, labels, names, options, runs};

/// Returns a sample of this length that holds one value.
fn sample(length: usize, value: usize) -> Tensor {
    Tensor::from_f32(&[1, length], vec![value as f32; length])
}

fn raw(sample: &Tensor) -> Vec<u8> {
    sample.bytes().to_vec()
}

/// Saves a sample without its batch axis.
fn as_npy(sample: &Tensor) -> Vec<u8> {
    npy(
        "<f4",
        false,
        &format!("({},)", sample.len()),
        sample.bytes(),
    )
}

/// Writes a small `TensorProto`, with its fields `dims`, `data_type`, `name` and `raw_data`.
fn proto(name: &str, sample: &Tensor) -> Vec<u8> {
    let start = [8, 1, 8, sample.len() as u8, 16, 1, 66, name.len() as u8];
    let data = [74, sample.bytes().len() as u8];
    [&start[..], name.as_bytes(), &data, sample.bytes()].concat()
}

fn audio() -> ValueInfo {
    declared("audio", Float32, "batch time")
}

fn pair() -> [ValueInfo; 2] {
    [declared("a", Float32, "1 2"), declared("b", Float32, "1 2")]
}

#[test]
fn each_form_gives_samples_of_their_own_lengths_in_the_order_of_their_numbers() {
    type Save = fn(&Tensor) -> Vec<u8>;
    let forms: [(&str, Save); 8] = [
        ("#.npy", as_npy),
        ("clip #.raw", raw),
        ("#.npz", |own| npz(&[("audio".into(), own.clone())])),
        ("audio/#.bin", raw),
        ("#/audio.npy", as_npy),
        ("#/other_name.npy", as_npy),
        ("test_data_set_#/input_0.pb", |own| proto("", own)),
        ("input_#.pb", |own| proto("audio", own)),
    ];
    let samples = Vec::from_iter((0..11).map(|at| sample(2 + at % 3, at)));
    for (pattern, save) in forms {
        let file = |(at, own): (usize, _)| (pattern.replace('#', &at.to_string()), save(own));
        let files = folder_of(samples.iter().enumerate().map(file));
        let data = Dataset::open(files.path()).unwrap();
        assert_eq!(
            runs(&data, &[audio()]).unwrap().concat(),
            samples,
            "{pattern}"
        );
        assert_eq!(data.answers(&[audio()], ""), None, "{pattern}");
    }
}

#[test]
fn the_zoos_tensors_go_by_their_names_or_else_by_their_numbers() {
    for (names, order) in [(["", ""], [0, 1]), (["b", "a"], [1, 0])] {
        let files = folder_of([
            ("test_data_set_0/input_0.pb", proto(names[0], &sample(2, 0))),
            ("test_data_set_0/input_1.pb", proto(names[1], &sample(2, 1))),
            ("test_data_set_0/output_0.pb", proto("y", &sample(3, 2))),
        ]);
        for path in [files.path(), &files.path().join("test_data_set_0")] {
            let found = runs(&Dataset::open(path).unwrap(), &pair()).unwrap();
            assert_eq!(found, [order.map(|value| sample(2, value))]);
        }
        let one = Dataset::open(&files.path().join("test_data_set_0/output_0.pb")).unwrap();
        assert_eq!(runs(&one, &[audio()]).unwrap(), [[sample(3, 2)]]);
    }
}

#[test]
fn a_list_names_each_samples_files() {
    let read = |list: &str| {
        let files = folder_of([
            ("my raw/0.raw", raw(&sample(2, 0))),
            ("1.raw", raw(&sample(2, 1))),
            ("list.txt", list.into()),
        ]);
        runs(&Dataset::open(&files.path().join("list.txt"))?, &pair())
    };
    for list in [
        "my raw/0.raw 1.raw",
        "\u{feff}#y\r\n\r\nb:=1.raw\ta:=my raw\\0.raw \r\n",
        "%y z\n\"my raw/0.raw\"  \"1.raw\"\n",
    ] {
        assert_eq!(
            read(list).unwrap(),
            [[sample(2, 0), sample(2, 1)]],
            "{list}"
        );
    }
    assert_error(read("1.raw 1.raw\n1.raw 2.raw"), &["line 2", "'2.raw'"]);
    assert_error(read("1.raw 1.raw 1.raw"), &["3 numbered inputs"]);
}

#[test]
fn raw_values_of_another_size_are_refused() {
    let files = folder_of([("0.raw", vec![0; 8]), ("1.raw", vec![0; 16])]);
    let data = Dataset::open(files.path()).unwrap();
    assert_error(
        runs(&data, &pair()[..1]),
        &["1.raw has 16 bytes", "takes 8"],
    );
    let image = declared("x", Float32, "batch height width");
    assert_error(runs(&data, &[image]), &["does not tell its sizes"]);
}

#[test]
fn the_labels_of_uneven_samples_are_one_array() {
    let in_classes = ["dog/1.npy", "cat/2.npy", "dog/3.npy"];
    let files = folder_of(
        (2..)
            .zip(in_classes)
            .map(|(length, name)| (name, as_npy(&sample(length, 0)))),
    );
    let labels = Dataset::open(files.path())
        .unwrap()
        .labels(&[audio()])
        .unwrap();
    assert_eq!(
        labels.batch(&[0, 1, 2]).unwrap(),
        [Tensor::vector(&[0, 1, 1])]
    );
}

#[test]
fn subfolders_that_may_be_no_classes_give_no_labels_unasked() {
    for (paths, finding) in [
        (
            ["clean/0.npy", "clean/1.npy", "noisy/0.npy", "noisy/1.npy"],
            "same names",
        ),
        (
            ["train/0.npy", "train/1.npy", "val/2.npy", "val/3.npy"],
            "parts of a data set",
        ),
    ] {
        let files = folder_of(paths.map(|path| (path, as_npy(&sample(2, 0)))));
        let inputs = [audio(), labels()];
        assert_error(
            runs(&Dataset::open(files.path()).unwrap(), &inputs),
            &[finding, "`classes`"],
        );
        let classes = [paths[2], paths[0]].map(|path| &path[..path.len() - 6]);
        let given = options(|options| options.classes = names(&classes));
        let data = Dataset::open_with(files.path(), &given).unwrap();
        assert_eq!(
            runs(&data, &inputs).unwrap()[0][1],
            Tensor::vector(&[1, 1, 0, 0])
        );
    }
}
