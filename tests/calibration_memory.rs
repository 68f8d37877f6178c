//! Tests that calibration's memory does not grow with the number of samples. The peak is that of
//! the whole process, so this file has one test.

use peak_alloc::PeakAlloc;
use qat::{Batch, Calibration, Dataset, Device, DeviceKind, DeviceOptions, QuantizeOptions};

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

const MODEL: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../artifacts/mnist/float.onnx"
);
const PIXELS: usize = 784;

#[test]
fn thirty_times_the_samples_take_no_more_memory_than_their_row_numbers() {
    let mut device = DeviceOptions::default();
    let mut options = QuantizeOptions::default();
    device.kind = DeviceKind::Cpu;
    device.threads = Some(1);
    options.calibration = Some(Calibration::Mse);
    options.calibration_samples = 1920;
    let device = Device::new(&device).unwrap();
    let [few, many] = [64, 1920].map(|count| {
        let pixels: Vec<f32> = (0..count * PIXELS)
            .map(|at| (at % 251) as f32 / 251.0)
            .collect();
        let data = Dataset::from(
            Batch::new()
                .with("input", &[count, PIXELS], &pixels)
                .unwrap(),
        );
        ALLOCATOR.reset_peak_usage();
        let before = ALLOCATOR.current_usage();
        assert_eq!(
            qat::quantize(MODEL, &data, &device, &options)
                .unwrap()
                .samples,
            count
        );
        ALLOCATOR.peak_usage() - before
    });
    assert!(many <= few + 1920 * 64, "{few} {many}");
}
