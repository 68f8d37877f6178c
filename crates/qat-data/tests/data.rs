//! Files in, batches out.

use std::fs;
use std::io::{Cursor, Write};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use qat_data::{Dataset, Samples, write_npz};
use qat_graph::{DType, Extent, Tensor, ValueInfo};
use tempfile::TempDir;
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

fn input(name: &str, dtype: DType, sample: &[usize]) -> ValueInfo {
    let sample = sample.iter().map(|&size| Extent::Fixed(size));
    ValueInfo::new(name, dtype, [Extent::Named("batch".into())].into_iter().chain(sample))
}

fn labels() -> ValueInfo {
    input("labels", DType::Int64, &[])
}

fn counting(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_integers(dtype, shape, (0..shape.iter().product::<usize>() as i64).collect())
}

fn npz(arrays: &[(String, Tensor)]) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    write_npz(&mut file, arrays).unwrap();
    file.into_inner()
}

/// The same arrays deflated and in zip64, followed by an entry that is no array.
fn repacked(npz: &[u8]) -> Vec<u8> {
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Deflated).large_file(true);
    let (mut source, mut packed) = (ZipArchive::new(Cursor::new(npz)).unwrap(), ZipWriter::new(Cursor::new(vec![])));
    for index in 0..source.len() {
        let mut entry = source.by_index(index).unwrap();
        packed.start_file(entry.name().unwrap(), options).unwrap();
        std::io::copy(&mut entry, &mut packed).unwrap();
    }
    packed.start_file("notes.npy", options).unwrap();
    packed.write_all(b"not an array").unwrap();
    packed.finish().unwrap().into_inner()
}

fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(data.iter().copied()).collect()
}

fn images() -> Vec<u8> {
    idx(&[2, 2, 2], &[0, 1, 2, 3, 51, 102, 204, 255])
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Opens the first of these files.
fn open(files: &[(&str, &[u8])]) -> Result<Dataset> {
    let folder = TempDir::new()?;
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes)?;
    }
    Dataset::open(&folder.path().join(files[0].0))
}

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T>, texts: &[&str]) {
    let error = result.unwrap_err().to_string();
    assert!(texts.iter().all(|text| error.contains(text)), "{error}");
}

#[test]
fn every_type_survives_writing_reading_and_batching() {
    for dtype in (1..=22).map(DType::from_onnx).filter(|dtype| dtype.bits() > 0) {
        let (name, tensor) = ("/layer/out:0", counting(dtype, &[2, 3]));
        let stored = npz(&[(name.into(), tensor.clone())]);
        for file in [repacked(&stored), stored] {
            let samples = open(&[("data", &file)]).unwrap().select(&[input(name, dtype, &[3])]).unwrap();
            assert_eq!(samples.count().unwrap(), 2);
            assert_eq!(samples.whole()[0], tensor);
            assert_eq!(samples.batch(&[1, 0, 1]), [tensor.take(&[3, 3], [3, 4, 5, 0, 1, 2, 3, 4, 5])]);
        }
    }
}

#[test]
fn large_arrays_are_read_in_pieces() {
    let tensor = counting(DType::Float32, &[900_001]);
    let data = open(&[("data.npz", &npz(&[("x".into(), tensor.clone())]))]).unwrap();
    assert_eq!(data.select(&[input("x", DType::Float32, &[])]).unwrap().whole(), [tensor]);
}

#[test]
fn arrays_take_the_order_and_types_of_the_inputs() {
    let arrays = vec![("labels".into(), counting(DType::Float64, &[3])), ("x".into(), counting(DType::UInt8, &[3, 1]))];
    let inputs = [ValueInfo::fixed("x", DType::Float32, &[8, 1]), labels()];
    let samples: Samples = Dataset::from_arrays(arrays).select(&inputs).unwrap();
    let batch = std::thread::scope(|scope| scope.spawn(|| samples.batch(&[2])).join().unwrap());
    assert_eq!(batch, [Tensor::from_f32(&[1, 1], vec![2.0]), Tensor::vector(&[2])]);
}

#[test]
fn mismatches_name_the_file_and_the_array() {
    let data = open(&[("data.npz", &repacked(&npz(&[("x".into(), counting(DType::Float32, &[2, 3]))])))]).unwrap();
    assert!(data.has("x") && !data.has("labels"));
    assert_error(data.select(&[labels()]), &["data.npz", "'labels'", "'x', 'notes'"]);
    assert_error(data.select(&[input("notes", DType::Float32, &[])]), &["data.npz", "cannot read the array 'notes'"]);
    assert_error(data.select(&[input("x", DType::Float32, &[4])]), &["data.npz", "'x'", "[2, 3]", "[batch, 4]"]);
    assert_error(data.select(&[input("x", DType::Float32, &[])]), &["[2, 3]", "[batch]"]);
    assert_error(data.select(&[input("x", DType::Bool, &[3])]), &["data.npz", "'x'", "holds 2.0"]);
}

#[test]
fn only_batching_needs_a_common_first_axis() {
    let select = |shapes: [&[usize]; 2]| {
        let arrays = ["a", "b"].into_iter().zip(shapes).map(|(name, s)| (name.into(), counting(DType::Int64, s)));
        let inputs = ["a", "b"].map(|name| ValueInfo { shape: None, ..input(name, DType::Int64, &[]) });
        Dataset::from_arrays(arrays.collect()).select(&inputs).unwrap()
    };
    assert_error(select([&[2], &[3]]).count(), &["'a' has 2", "'b' has 3"]);
    assert_error(select([&[2], &[]]).count(), &["'b' is a scalar"]);
    assert_error(select([&[0], &[0, 2]]).count(), &["0 samples"]);
    assert_eq!(select([&[2], &[]]).whole()[1], Tensor::from_i64(&[], vec![0]));
}

#[test]
fn idx_images_are_scaled_and_reshaped_and_find_their_labels() {
    let classes = idx(&[2], &[7, 9]);
    for files in [
        [("train-images-idx3-ubyte.gz", &*gzip(&images())), ("train-labels-idx1-ubyte", &classes)],
        [("t10k-images.idx3-ubyte", &images()), ("t10k-labels.idx1-ubyte.gz", &gzip(&classes))],
    ] {
        let data = open(&files).unwrap();
        assert!(data.has("labels") && !data.has("target"));
        let samples = data.select(&[input("pixels", DType::Float32, &[1, 2, 2]), labels()]).unwrap();
        let expected = [Tensor::from_f32(&[1, 1, 2, 2], vec![0.2, 0.4, 0.8, 1.0]), Tensor::vector(&[9])];
        assert_eq!(samples.batch(&[1]), expected);
        assert_eq!(samples.whole(), samples.batch(&[0, 1]));
        let unscaled = data.select(&[input("x", DType::Int32, &[4])]).unwrap();
        assert_eq!(*unscaled.batch(&[1])[0].to_i64(), [51, 102, 204, 255]);
    }
}

#[test]
fn idx_mistakes_are_explained() {
    let (name, x) = ("a-images-idx3-ubyte", input("x", DType::Float32, &[4]));
    let alone = open(&[(name, &images())]).unwrap();
    assert!(!alone.has("labels") && alone.select(std::slice::from_ref(&x)).is_ok());
    assert_error(alone.select(&[labels()]), &[name, "a-labels-idx1-ubyte.gz"]);
    assert_error(alone.select(&[input("target", DType::Float32, &[])]), &["'target'"]);
    assert_error(alone.select(&[x, input("y", DType::Float32, &[4])]), &["'x', 'y'"]);
    assert_error(alone.select(&[input("x", DType::Float32, &[5])]), &["[2, 2]", "[batch, 5]"]);
    let short = ("a-labels-idx1-ubyte", &*idx(&[1], &[0]));
    assert_error(open(&[(name, &images()), short]).unwrap().select(&[labels()]), &[short.0, "[1]", "2 images"]);
    assert_error(open(&[short]), &["1 labels", name]);
    assert_error(open(&[(name, &idx(&[u32::MAX, 100, 100], &[0]))]), &["ends sooner"]);
}

#[test]
fn other_files_are_refused() {
    assert_error(open(&[("a.csv", b"1,2,3")]), &["a.csv", "unknown", ".npz"]);
    assert_error(open(&[("a.csv.gz", &gzip(b"1,2,3"))]), &["not an IDX file"]);
    assert_error(open(&[("a.npy", b"\x93NUMPY\x01\x00")]), &["savez"]);
    assert_error(open(&[("a", b"")]), &["empty"]);
    assert_error(Dataset::open(TempDir::new().unwrap().path()), &["folder"]);
}

#[test]
fn damage_gives_an_error_or_the_right_values() {
    let stored = npz(&[("x".into(), counting(DType::Float32, &[2, 4]))]);
    let read = |file: &[u8]| open(&[("data", file)])?.select(&[input("x", DType::Float32, &[4])]).map(|s| s.whole());
    for file in [gzip(&images()), repacked(&stored), stored] {
        let expected = read(&file).unwrap();
        for at in 0..file.len() {
            let mut flipped = file.clone();
            flipped[at] ^= 0xff;
            for damaged in [&file[..at], &flipped] {
                assert!(read(damaged).ok().is_none_or(|arrays| arrays == expected), "at byte {at}");
            }
        }
    }
}
