//! Reads arbitrary bytes as one of our checkpoints, which may fail but must not panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = qat_store::Checkpoint::from_bytes(bytes);
});
