//! Averages a step's gradients over ranks that have GPUs.
//!
//! Each rank weighs its gradients into a few buffers that stay in place, and those are summed over the
//! ranks where they lie. So the optimizer always finds the gradients at the same addresses, and stays
//! captured. Only the sum itself differs between NCCL and the way through the host.

use anyhow::{Context, Result};
use qat_base::ErrorKind;
use qat_graph::{Builder, DType, Graph, Tensor, ValueInfo};
use qat_ranks::{Group, Nccl};
use qat_runtime::accelerator::Stretches;
use qat_runtime::{Buffer, Device, Session, StepLoss};

/// The exchange of the gradients of one model.
pub struct GpuExchange {
    /// The parameters with their shapes, in the same order on every rank.
    parameters: Vec<(String, Vec<usize>)>,
    /// Multiplies each gradient by this rank's share of the loss's terms.
    weighing: Session,
    /// `None` before the first step, by which all ranks are known to have the same kind of device.
    transport: Option<Transport>,
}

/// What carries the sums.
enum Transport {
    Nccl(Nccl),
    /// MPI, from the host's memory. It comes with the reason why NCCL is not used, on CUDA.
    Host(Option<String>),
}

impl GpuExchange {
    /// Prepares the exchange for these parameters, which come with their shapes.
    pub fn new(parameters: Vec<(String, Vec<usize>)>, device: &Device) -> Result<Self> {
        let shapes = Vec::from_iter(parameters.iter().map(|(_, shape)| &shape[..]));
        Ok(Self {
            weighing: weighing(&shapes, device)?,
            parameters,
            transport: None,
        })
    }

    /// Returns the parameters with their shapes, in the order in which their gradients come and go.
    pub fn parameters(&self) -> &[(String, Vec<usize>)] {
        &self.parameters
    }

    /// Tells the user why CUDA's gradients take the slower way, if they do.
    pub fn notice(&self) -> Option<String> {
        let Some(Transport::Host(Some(reason))) = &self.transport else {
            return None;
        };
        Some(format!(
            "the ranks cannot use NCCL ({reason}), so gradients go through the host, which is slower"
        ))
    }

    /// Takes this rank's mean loss and its gradients, and returns those of the whole batch. Each rank
    /// counts as much as it has loss terms.
    pub fn average(
        &mut self,
        ranks: &Group,
        own: StepLoss,
        gradients: Vec<Buffer>,
    ) -> Result<(StepLoss, Vec<Buffer>)> {
        let losses = ranks.gather("shares its loss", (own.loss, own.terms))?;
        let terms: u64 = losses.iter().map(|(_, terms)| terms).sum();
        let share = |own: u64| own as f64 / terms.max(1) as f64;
        let weighted = |&(loss, terms): &(f32, u64)| f64::from(loss) * share(terms);
        let loss = losses.iter().map(weighted).sum::<f64>() as f32;

        let transport = match &mut self.transport {
            Some(transport) => transport,
            unknown => unknown.insert(Transport::choose(ranks, self.weighing.device())?),
        };
        let (gradients, stretches) = weigh(&mut self.weighing, gradients, share(own.terms) as f32)?;
        match transport {
            Transport::Nccl(nccl) => nccl.sum(ranks, stretches.lend()?)?.map_err(|reason| {
                ErrorKind::Ranks.error(format!(
                    "{reason}; NCCL_DEBUG=WARN tells more, and QAT_NCCL=0 does without NCCL"
                ))
            })?,
            Transport::Host(_) => sum_on_host(ranks, &*stretches)?,
        }
        Ok((StepLoss { loss, terms }, gradients))
    }
}

impl Transport {
    /// Takes NCCL if all ranks can use it, and if it gets a trial sum right.
    fn choose(ranks: &Group, device: &Device) -> Result<Self> {
        let Some(gpu) = device.accelerator().and_then(|gpu| gpu.cuda()) else {
            return Ok(Self::Host(None));
        };
        let mut nccl = match Nccl::join(ranks, gpu)? {
            Ok(nccl) => nccl,
            Err(reason) => return Ok(Self::Host(Some(reason))),
        };
        // NCCL connects the ranks only in its first sum, which is where a network's faults show.
        let ones = vec![Tensor::from_f32(&[2], vec![1.0; 2]).into()];
        let (_, trial) = weigh(&mut weighing(&[&[2]], device)?, ones, 1.0)?;
        if let Err(reason) = nccl.sum(ranks, trial.lend()?)? {
            return Ok(Self::Host(Some(reason)));
        }
        let is_wrong = trial.read()? != [ranks.size() as f32; 2];
        Ok(if ranks.any("tries NCCL", is_wrong)? {
            Self::Host(Some("it gets a trial sum wrong".into()))
        } else {
            Self::Nccl(nccl)
        })
    }
}

/// A session that multiplies tensors of these shapes by its last input, a scalar.
fn weighing(shapes: &[&[usize]], device: &Device) -> Result<Session> {
    let b = Builder::default();
    let weight = b.fresh("weight");
    let mut graph = Graph::default();
    for shape in shapes {
        let gradient = b.fresh("gradient");
        let declare = |name: &str| ValueInfo::fixed(name, DType::Float32, shape);
        graph.inputs.push(declare(&gradient));
        graph.outputs.push(declare(&b.mul(&gradient, &weight)));
    }
    graph
        .inputs
        .push(ValueInfo::fixed(&weight, DType::Float32, &[]));
    graph.nodes = b.take_nodes();
    Session::new(graph, device)
}

/// Runs a session from [`weighing`], and returns the products with their memory.
fn weigh(
    session: &mut Session,
    mut tensors: Vec<Buffer>,
    weight: f32,
) -> Result<(Vec<Buffer>, Box<dyn Stretches>)> {
    tensors.push(Tensor::scalar(weight).into());
    let products = session.start(tensors)?;
    let gpu = session.device().accelerator();
    let stretches = gpu.context("the device is no GPU")?.stretches(&products)?;
    Ok((products, stretches))
}

/// Replaces tensors on a GPU by their sums over the ranks, which MPI makes on the host.
fn sum_on_host(ranks: &Group, stretches: &dyn Stretches) -> Result<()> {
    let own = stretches.read()?;
    let sums = ranks.start(move |link| {
        let mut sums = vec![0.0; own.len()];
        link.sum(0, &own, &mut sums)?;
        Ok(sums)
    });
    stretches.write(&sums.wait()?);
    Ok(())
}
