//! Reads arbitrary bytes as an ONNX Runtime checkpoint, which may fail but must not panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = qat_store::ort::OrtCheckpoint::from_bytes(bytes, None);
});
