//! What the observer of a job may answer.

use std::ops::ControlFlow;

use qat_ranks::Group;
use qat_train::observer::{Event, Observer};

/// What an observer returns: `()` to let the job go on, or a [`ControlFlow`] to be able to cancel
/// it.
///
/// After `Break`, the job ends with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled) within
/// about one batch. If it is training, it saves first, so that it can be resumed.
///
/// ```
/// # let mnist = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
/// # let float = mnist.join("float.onnx");
/// use std::ops::ControlFlow;
///
/// let digits = qat::Dataset::open(mnist.join("train-images-idx3-ubyte.gz"))?;
/// let device = qat::Device::auto()?;
/// let outcome = qat::quantize_with(&float, &digits, &device, &Default::default(), |event| match event {
///     qat::Event::Stage { stage: qat::Stage::Calibrating, done: 1.., .. } => ControlFlow::Break(()),
///     _ => ControlFlow::Continue(()),
/// });
/// assert_eq!(outcome.unwrap_err().kind(), qat::ErrorKind::Cancelled);
/// # Ok::<(), qat::Error>(())
/// ```
pub trait Reply: sealed::Sealed {}

impl Reply for () {}
impl Reply for ControlFlow<()> {}

mod sealed {
    use std::ops::ControlFlow;

    pub trait Sealed {
        fn into_flow(self) -> ControlFlow<()>;
    }

    impl Sealed for () {
        fn into_flow(self) -> ControlFlow<()> {
            ControlFlow::Continue(())
        }
    }

    impl Sealed for ControlFlow<()> {
        fn into_flow(self) -> ControlFlow<()> {
            self
        }
    }
}

/// Makes the observer of a job on these ranks from the user's callback.
pub(crate) fn observer<'a, R: Reply>(
    ranks: &Group,
    mut observe: impl FnMut(Event) -> R + 'a,
) -> Observer<'a> {
    Observer::new(ranks, move |event| observe(event).into_flow())
}
