#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = qat_store::Checkpoint::read(&mut { bytes }, bytes.len() as u64);
});
