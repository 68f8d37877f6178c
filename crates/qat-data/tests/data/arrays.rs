//! Files of arrays.

use std::fs;
use std::io::{Cursor, Write};

use flate2::{Compression, write::GzEncoder};
use qat_data::{Dataset, Feed, Order, Samples, write_npz};
use qat_graph::{DType, Tensor, ValueInfo};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

use crate::{assert_error, counting, folder, input, labels, open, open_with};

pub fn npz(arrays: &[(String, Tensor)]) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    write_npz(&mut file, arrays).unwrap();
    file.into_inner()
}

/// Returns the same arrays deflated and in zip64, followed by an entry that is no array.
fn repacked(npz: &[u8]) -> Vec<u8> {
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Deflated)
        .large_file(true);
    let mut source = ZipArchive::new(Cursor::new(npz)).unwrap();
    let mut packed = ZipWriter::new(Cursor::new(vec![]));
    for index in 0..source.len() {
        let mut entry = source.by_index(index).unwrap();
        packed.start_file(entry.name().unwrap(), options).unwrap();
        std::io::copy(&mut entry, &mut packed).unwrap();
    }
    packed.start_file("notes.npy", options).unwrap();
    packed.write_all(b"not an array").unwrap();
    packed.finish().unwrap().into_inner()
}

pub fn npy(descr: &str, fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if fortran { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}\n");
    [
        b"\x93NUMPY\x01\x00",
        &(header.len() as u16).to_le_bytes()[..],
        header.as_bytes(),
        data,
    ]
    .concat()
}

fn zipped(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        archive
            .start_file(
                *name,
                SimpleFileOptions::default().compression_method(CompressionMethod::Stored),
            )
            .unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

pub fn named(arrays: &[(&str, Tensor)]) -> Dataset {
    Dataset::from_arrays(
        arrays
            .iter()
            .map(|(name, tensor)| (name.to_string(), tensor.clone()))
            .collect(),
    )
}

fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8]
        .into_iter()
        .chain(sizes)
        .chain(data.iter().copied())
        .collect()
}

fn images() -> Vec<u8> {
    idx(&[2, 2, 2], &[0, 1, 2, 3, 51, 102, 204, 255])
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_type_survives_writing_reading_and_batching() {
    for dtype in (1..=22)
        .map(DType::from_onnx)
        .filter(|dtype| dtype.bits() > 0)
    {
        let name = "/layer/out:0";
        let tensor = counting(dtype, &[2, 3]);
        let stored = npz(&[(name.into(), tensor.clone())]);
        for file in [repacked(&stored), stored] {
            let samples = open(&[("data", &file)])
                .unwrap()
                .select(&[input(name, dtype, &[3])])
                .unwrap();
            assert_eq!(samples.count().unwrap(), 2);
            assert_eq!(samples.whole().unwrap()[0], tensor);
            assert_eq!(
                samples.batch(&[1, 0, 1]).unwrap(),
                [tensor.take(&[3, 3], [3, 4, 5, 0, 1, 2, 3, 4, 5])]
            );
        }
    }
}

#[test]
fn large_arrays_are_read_in_pieces() {
    let tensor = counting(DType::Float32, &[900_001]);
    let data = open(&[("data.npz", &npz(&[("x".into(), tensor.clone())]))]).unwrap();
    assert_eq!(
        data.select(&[input("x", DType::Float32, &[])])
            .unwrap()
            .whole()
            .unwrap(),
        [tensor]
    );
}

#[test]
fn arrays_take_the_order_and_types_of_the_inputs() {
    let arrays = vec![
        ("labels".into(), counting(DType::Float64, &[3])),
        ("x".into(), counting(DType::UInt8, &[3, 1])),
    ];
    let inputs = [ValueInfo::fixed("x", DType::Float32, &[8, 1]), labels()];
    let samples: Samples = Dataset::from_arrays(arrays).select(&inputs).unwrap();
    let batch =
        std::thread::scope(|scope| scope.spawn(|| samples.batch(&[2]).unwrap()).join().unwrap());
    assert_eq!(
        batch,
        [Tensor::from_f32(&[1, 1], vec![2.0]), Tensor::vector(&[2])]
    );
}

#[test]
fn mismatches_name_the_file_and_the_array() {
    let data = open(&[(
        "data.npz",
        &repacked(&npz(&[("x".into(), counting(DType::Float32, &[2, 3]))])),
    )])
    .unwrap();
    assert_eq!(data.answers(&[], ""), None);
    assert_error(
        data.select(&[labels()]),
        &["data.npz", "'labels'", "'x', 'notes'"],
    );
    assert_error(
        data.select(&[input("notes", DType::Float32, &[])]),
        &["data.npz", "cannot read the array 'notes'"],
    );
    assert_error(
        data.select(&[input("x", DType::Float32, &[4])]),
        &["data.npz", "'x'", "[2, 3]", "[batch, 4]"],
    );
    assert_error(
        data.select(&[input("x", DType::Float32, &[])]),
        &["[2, 3]", "[batch]"],
    );
    assert_error(
        data.select(&[input("x", DType::Bool, &[3])]),
        &["data.npz", "'x'", "holds 2.0"],
    );
}

#[test]
fn only_batching_needs_a_common_first_axis() {
    let select = |shapes: [&[usize]; 2]| {
        let arrays = ["a", "b"]
            .into_iter()
            .zip(shapes)
            .map(|(name, s)| (name.into(), counting(DType::Int64, s)));
        let inputs = ["a", "b"].map(|name| ValueInfo {
            shape: None,
            ..input(name, DType::Int64, &[])
        });
        Dataset::from_arrays(arrays.collect())
            .select(&inputs)
            .unwrap()
    };
    assert_error(select([&[2], &[3]]).count(), &["'a' has 2", "'b' has 3"]);
    assert_error(select([&[2], &[]]).count(), &["'b' is a scalar"]);
    assert_error(select([&[0], &[0, 2]]).count(), &["0 samples"]);
    assert_eq!(
        select([&[2], &[]]).whole().unwrap()[1],
        Tensor::from_i64(&[], vec![0])
    );
}

#[test]
fn idx_images_are_scaled_and_reshaped_and_find_their_labels() {
    let classes = idx(&[2], &[7, 9]);
    for files in [
        [
            ("train-images-idx3-ubyte.gz", &*gzip(&images())),
            ("train-labels-idx1-ubyte", &classes),
        ],
        [
            ("t10k-images.idx3-ubyte", &images()),
            ("t10k-labels.idx1-ubyte.gz", &gzip(&classes)),
        ],
    ] {
        let data = open(&files).unwrap();
        assert_eq!(data.answers(&[], ""), Some("labels"));
        let samples = data
            .select(&[input("pixels", DType::Float32, &[1, 2, 2]), labels()])
            .unwrap();
        let expected = [
            Tensor::from_f32(&[1, 1, 2, 2], vec![0.2, 0.4, 0.8, 1.0]),
            Tensor::vector(&[9]),
        ];
        assert_eq!(samples.batch(&[1]).unwrap(), expected);
        assert_eq!(samples.whole().unwrap(), samples.batch(&[0, 1]).unwrap());
        let unscaled = data.select(&[input("x", DType::Int32, &[4])]).unwrap();
        assert_eq!(
            *unscaled.batch(&[1]).unwrap()[0].to_i64(),
            [51, 102, 204, 255]
        );
    }
}

#[test]
fn idx_mistakes_are_explained() {
    let name = "a-images-idx3-ubyte";
    let x = input("x", DType::Float32, &[4]);
    let alone = open(&[(name, &images())]).unwrap();
    assert!(alone.answers(&[], "").is_none() && alone.select(std::slice::from_ref(&x)).is_ok());
    assert_error(alone.select(&[labels()]), &[name, "a-labels-idx1-ubyte.gz"]);
    assert_error(
        alone.select(&[input("target", DType::Float32, &[])]),
        &["'target'"],
    );
    assert_error(
        alone.select(&[x, input("y", DType::Float32, &[4])]),
        &["'x', 'y'"],
    );
    assert_error(
        alone.select(&[input("x", DType::Float32, &[5])]),
        &["[2, 2]", "[batch, 5]"],
    );
    let short = ("a-labels-idx1-ubyte", &*idx(&[1], &[0]));
    assert_error(
        open(&[(name, &images()), short])
            .unwrap()
            .select(&[labels()]),
        &[short.0, "[1]", "2 images"],
    );
    assert_error(open(&[short]), &["1 labels", name]);
    assert_error(
        open(&[(name, &idx(&[u32::MAX, 100, 100], &[0]))]),
        &["ends sooner"],
    );
}

#[test]
fn other_files_are_refused() {
    assert_error(open(&[("a.dat", b"1,2,3")]), &["a.dat", "unknown", ".npz"]);
    assert_error(open(&[("a.txt", b"1,2,3")]), &["a.txt", "`tokenizer`"]);
    assert_error(open(&[("a.csv.gz", &gzip(b"1,2,3"))]), &["not an IDX file"]);
    assert_error(open(&[("a.npy", b"\x93NUMPY\x01\x00")]), &["cut short"]);
    assert_error(
        open(&[("a.pkl", b"\x80\x04cos\nsystem\n")]),
        &["pickle", "never loaded"],
    );
    assert_error(
        open(&[("a.pt", &zipped(&[("archive/data.pkl", b"\x80\x02")]))]),
        &["pickle"],
    );
    assert_error(open(&[("a", b"")]), &["empty"]);
    assert_error(Dataset::open(folder(&[]).path()), &["folder holds no"]);
}

#[test]
fn damage_gives_an_error_or_the_right_values() {
    let stored = npz(&[("x".into(), counting(DType::Float32, &[2, 4]))]);
    let read = |file: &[u8]| {
        open(&[("data", file)])?
            .select(&[input("x", DType::Float32, &[4])])
            .and_then(|s| s.whole())
    };
    for file in [gzip(&images()), repacked(&stored), stored] {
        let expected = read(&file).unwrap();
        for at in 0..file.len() {
            let mut flipped = file.clone();
            flipped[at] ^= 0xff;
            for damaged in [&file[..at], &flipped] {
                assert!(
                    read(damaged).ok().is_none_or(|arrays| arrays == expected),
                    "at byte {at}"
                );
            }
        }
    }
}

#[test]
fn every_container_and_layout_reads_as_the_clean_file_does_loaded_or_from_disk() {
    let clean = [
        counting(DType::Float32, &[3, 2]),
        Tensor::vector(&[0, 1, 2]),
    ];
    let inputs = [input("in", DType::Float32, &[2]), labels()];
    let doubles = |order: [f64; 6]| order.map(f64::to_be_bytes).concat();
    let swapped = npy(
        ">f8",
        false,
        "(3, 2)",
        &doubles([0.0, 1.0, 2.0, 3.0, 4.0, 5.0]),
    );
    let fortran = npy(
        ">f8",
        true,
        "(3, 2)",
        &doubles([0.0, 2.0, 4.0, 1.0, 3.0, 5.0]),
    );
    let classes = npy("|u1", false, "(3,)", &[0, 1, 2]);
    let objects = npy("|O", false, "(3,)", b"\x80\x04");
    let index = r#"{"in":{"dtype":"BF16","shape":[3,2],"data_offsets":[0,12]},"labels":{"dtype":"I64","shape":[3],"data_offsets":[12,36]},
        "other":{"dtype":"F8_E5M2","shape":[1],"data_offsets":[36,37]}}"#;
    let halves = clean[0].cast(DType::BFloat16);
    let files = folder(&[
        (
            "swapped.npz",
            &zipped(&[
                ("in.npy", &swapped),
                ("labels.npy", &classes),
                ("names.npy", &objects),
            ]),
        ),
        (
            "fortran.npz",
            &repacked(&zipped(&[("in.npy", &fortran), ("labels.npy", &classes)])),
        ),
        (
            "d.safetensors",
            &[
                &(index.len() as u64).to_le_bytes(),
                index.as_bytes(),
                halves.bytes(),
                clean[1].bytes(),
                &[0],
            ]
            .concat(),
        ),
        ("arrays/in.npy", &swapped),
        ("arrays/labels.NPY", &classes),
        ("arrays/names.npy", &objects),
        ("arrays/README.md", b"stray"),
    ]);
    for (name, most_loaded_bytes) in ["swapped.npz", "fortran.npz", "d.safetensors", "arrays"]
        .into_iter()
        .flat_map(|name| [(name, 0), (name, 1 << 20)])
    {
        let options = crate::options(|options| options.most_loaded_bytes = most_loaded_bytes);
        let samples = Dataset::open_with(&files.path().join(name), &options)
            .unwrap()
            .select(&inputs)
            .unwrap();
        assert_eq!(
            samples.is_loaded(),
            most_loaded_bytes > 0 || name == "fortran.npz",
            "{name}"
        );
        assert_eq!(samples.whole().unwrap(), clean, "{name}");
        let mut feed = Feed::new(&samples, Order::plain(3, 2), 1..2).unwrap();
        assert_eq!(
            feed.next_batch().unwrap()[0].tensors,
            [
                Tensor::from_f32(&[1, 2], vec![4.0, 5.0]),
                Tensor::vector(&[2])
            ],
            "{name}"
        );
    }
}

#[test]
fn damage_is_found_in_an_array_that_stays_on_disk() {
    let on_disk = |bytes: &[u8]| {
        open_with(&[("d", bytes)], |options| options.most_loaded_bytes = 0)?.select(&[input(
            "x",
            DType::Float32,
            &[2],
        )])
    };
    let array = npy("<f4", false, "(2, 2)", &[7; 16]);
    assert_error(on_disk(&array[..array.len() - 1]), &["ends sooner"]);
    let mut archive = zipped(&[("x.npy", &array)]);
    let at = archive
        .windows(16)
        .position(|window| window == [7; 16])
        .unwrap();
    archive[at] = 8;
    assert_error(on_disk(&archive), &["'x'", "damaged"]);

    let files = folder(&[("x.npy", &array)]);
    let options = crate::options(|options| options.most_loaded_bytes = 0);
    let samples = Dataset::open_with(files.path(), &options)
        .unwrap()
        .select(&[input("x", DType::Float32, &[2])])
        .unwrap();
    fs::write(files.path().join("x.npy"), &array[..array.len() - 1]).unwrap();
    assert!(format!("{:#}", samples.batch(&[1]).unwrap_err()).contains("cannot read sample 1"));
}

#[test]
fn labels_come_as_any_integers_whole_floats_a_column_or_one_hot() {
    let read = |tensor: Tensor, input: &ValueInfo| {
        named(&[("labels", tensor)])
            .select(std::slice::from_ref(input))?
            .whole()
    };
    let classes = Tensor::vector(&[2, 0]);
    let matrix = |values: [f32; 6]| Tensor::from_f32(&[2, 3], values.to_vec());
    let one_hot = matrix([0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
    let types = [DType::UInt8, DType::Int16, DType::UInt64, DType::Float64]
        .map(|dtype| classes.cast(dtype));
    for form in types.into_iter().chain([
        classes.reshaped(&[2, 1]),
        one_hot.cast(DType::Bool),
        one_hot,
    ]) {
        assert_eq!(
            read(form, &labels()).unwrap(),
            std::slice::from_ref(&classes)
        );
    }
    assert_error(
        read(matrix([0.0, 0.0, 1.0, 1.0, 1.0, 0.0]), &labels()),
        &["[2, 3]", "sample 1 is not one-hot"],
    );
    assert_error(
        read(matrix([0.1, 0.1, 0.8, 1.0, 0.0, 0.0]), &labels()),
        &["sample 0 is not one-hot"],
    );
    assert_error(
        read(Tensor::from_f32(&[2], vec![1.0, 0.5]), &labels()),
        &["holds 0.5"],
    );

    let pixels = input("labels", DType::Int64, &[2]);
    let cube = |values: [i64; 4]| Tensor::from_i64(&[1, 2, 2], values.to_vec());
    assert_eq!(
        *read(cube([0, 0, 1, 1]), &pixels).unwrap()[0].to_i64(),
        [1, 1]
    );
    assert_error(
        read(cube([0, 1, 1, 0]), &pixels),
        &["both axis 1 and axis 2"],
    );
}

#[test]
fn arrays_with_generic_names_are_taken_only_where_one_match_is_possible() {
    let rows = counting(DType::Float32, &[3, 2]);
    let classes = counting(DType::Int64, &[3]);
    let features = input("in", DType::Float32, &[2]);
    let target = input("target", DType::Float32, &[2]);
    for names in [
        ["x", "y"],
        ["X", "Y"],
        ["arr_0", "arr_1"],
        ["arr_1", "arr_0"],
        ["in", "y"],
    ] {
        let data = named(&[
            (names[1], classes.clone()),
            (names[0], rows.clone()),
            ("extra", rows.clone()),
        ]);
        assert_eq!(
            data.select(&[features.clone(), labels()])
                .unwrap()
                .whole()
                .unwrap(),
            [rows.clone(), classes.clone()]
        );
        assert_eq!(
            data.answers(std::slice::from_ref(&features), ""),
            Some("labels")
        );
    }
    let both = [features.clone(), target];
    let twins = |names: [&str; 2]| named(&names.map(|name| (name, rows.clone())));
    assert!(
        twins(["x", "y"]).select(&both).is_ok()
            && twins(["x", "y"]).answers(&both[..1], "") == Some("target")
    );
    assert_error(
        twins(["arr_0", "arr_1"]).select(&both),
        &["both 'arr_0' and 'arr_1' would fit 'in'"],
    );
    assert_error(
        twins(["x", "y"]).select(&[features, labels()]),
        &["no array named 'labels'", "'y' has shape [3, 2]"],
    );
    assert_error(
        twins(["a", "b"]).select(&both),
        &["no array named 'in'", "'a', 'b'"],
    );
}

#[test]
fn the_digest_covers_each_row_of_an_array_on_disk() {
    let digest = |changed: Option<usize>| {
        // So many rows that the quick checksum takes only every third.
        let mut values = vec![0; 150_000];
        if let Some(row) = changed {
            values[row] = 1;
        }
        let data = open_with(
            &[("x.npy", &npy("|i1", false, "(150000,)", &values))],
            |options| options.most_loaded_bytes = 0,
        );
        data.unwrap()
            .select(&[input("x", DType::Int8, &[])])
            .unwrap()
            .digest(&qat_base::Silent)
            .unwrap()
    };
    assert_eq!(digest(None), digest(None));
    assert!(
        [1, 74_999, 149_999]
            .into_iter()
            .all(|row| digest(Some(row)) != digest(None))
    );
}

#[test]
fn an_array_is_read_only_when_it_is_asked_for() {
    let array = npy("<f4", false, "(1, 2)", &[0; 8]);
    let files = folder(&[("x.npy", &array), ("other.npy", &array)]);
    let data = Dataset::open(files.path()).unwrap();
    data.select(&[input("x", DType::Float32, &[2])]).unwrap();
    fs::write(
        files.path().join("other.npy"),
        npy("<f4", false, "(1,)", &1.5_f32.to_le_bytes()),
    )
    .unwrap();
    assert_eq!(
        data.array("other").unwrap(),
        Some(Tensor::from_f32(&[1], vec![1.5]))
    );
}

#[test]
fn no_entry_of_a_written_archive_leads_out_of_its_folder() {
    for (name, entry) in [
        ("../../y", "%2E%2E/%2E%2E/y.npy"),
        ("/tmp/y", "%2Ftmp/y.npy"),
        ("C:\\y\n", "C%3A%5Cy%0A.npy"),
        ("dense/y:0", "dense/y:0.npy"),
        ("100%41", "100%41.npy"),
    ] {
        let file = npz(&[(name.into(), Tensor::vector(&[7]))]);
        assert_eq!(
            ZipArchive::new(Cursor::new(&file))
                .unwrap()
                .name_for_index(0)
                .unwrap()
                .unwrap(),
            entry
        );
        assert_eq!(
            open(&[("d.npz", &file)]).unwrap().array(name).unwrap(),
            Some(Tensor::vector(&[7]))
        );
    }
}

#[test]
fn labels_under_a_near_name_are_not_passed_over() {
    let features = input("in", DType::Float32, &[2]);
    let data = named(&[
        ("in", counting(DType::Float32, &[3, 2])),
        ("Label", counting(DType::Int64, &[3])),
    ]);
    assert_eq!(
        data.answers(std::slice::from_ref(&features), ""),
        Some("labels")
    );
    assert_eq!(
        data.select(&[features, labels()]).unwrap().whole().unwrap()[1],
        Tensor::vector(&[0, 1, 2])
    );
}
