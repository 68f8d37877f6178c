//! Hands a batch's values and their gradients to the statistics that read them: on the GPU where they
//! lie, or else on the host.

use anyhow::Result;
use qat_graph::Tensor;
use qat_runtime::memory::is_out_of_memory;
use qat_runtime::{Buffer, Device};

/// A pair with fewer elements is read back as it is. That takes less time than launching kernels on it,
/// and what those would send back is hardly smaller.
const MIN_ELEMENTS_ON_GPU: usize = 1 << 14;

/// Pairs of a value and a gradient, each of which is handed out once.
pub struct Pairs<'a> {
    tensors: Vec<Buffer>,
    /// The positions of each pair's tensors. It is `None` if there is nothing to hand out.
    pairs: Vec<Option<[usize; 2]>>,
    device: &'a Device,
}

impl<'a> Pairs<'a> {
    /// Takes the results of a run, and the positions of each pair among them. A pair that has none,
    /// or has an empty tensor, is not handed out.
    pub fn new(tensors: Vec<Buffer>, pairs: &[Option<[usize; 2]>], device: &'a Device) -> Self {
        let has_elements = |pair: &[usize; 2]| pair.iter().all(|&at| length(&tensors[at]) > 0);
        Self {
            pairs: pairs.iter().map(|pair| pair.filter(has_elements)).collect(),
            tensors,
            device,
        }
    }

    /// On a GPU, gives `take` each large pair, with its number. If `take` runs out of memory, it must
    /// have counted nothing, and the pair is left for the host.
    pub fn take_on_gpu(
        &mut self,
        mut take: impl FnMut(usize, [&Buffer; 2]) -> Result<()>,
    ) -> Result<()> {
        if self.device.accelerator().is_none() {
            return Ok(());
        }
        for (number, pair) in self.pairs.iter_mut().enumerate() {
            let Some(tensors) = pair.map(|pair| pair.map(|at| &self.tensors[at])) else {
                continue;
            };
            if tensors.iter().all(|own| length(own) < MIN_ELEMENTS_ON_GPU) {
                continue;
            }
            match take(number, tensors) {
                Ok(()) => *pair = None,
                Err(error) if is_out_of_memory(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Gives `take` all pairs that are left, by their numbers. It runs in the device's thread pool.
    pub fn take_on_host(self, take: impl FnOnce(&[Option<[&Tensor; 2]>]) + Send) -> Result<()> {
        let mut is_needed = vec![false; self.tensors.len()];
        for &at in self.pairs.iter().flatten().flatten() {
            is_needed[at] = true;
        }
        let fetch = |(tensor, is_needed): (Buffer, bool)| is_needed.then(|| tensor.into_host());
        let fetched = self.tensors.into_iter().zip(is_needed).map(fetch);
        let tensors: Vec<Option<Tensor>> = fetched.map(Option::transpose).collect::<Result<_>>()?;
        let look_up = |pair: &Option<[usize; 2]>| {
            let [value, gradient] = (*pair)?.map(|at| tensors[at].as_ref());
            Some([value?, gradient?])
        };
        let pairs = Vec::from_iter(self.pairs.iter().map(look_up));
        self.device.install(|| take(&pairs));
        Ok(())
    }
}

fn length(tensor: &Buffer) -> usize {
    tensor.shape().iter().product()
}
