//! Chooses the instruction set once, and compiles each kernel for all of them.

use std::sync::LazyLock;

/// The instruction sets that each kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InstructionSet {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// What the processor has and `QAT_CPU_ISA` allows.
#[derive(Clone, Copy)]
pub(crate) struct Features {
    pub set: InstructionSet,
    /// Whether there is VNNI, which adds four products of bytes exactly. Older instructions
    /// saturate at 16 bits.
    pub has_int8: bool,
    /// Whether there is a dot product of bfloat16 pairs.
    pub has_bf16: bool,
}

fn detect() -> Features {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        let cap = std::env::var("QAT_CPU_ISA").unwrap_or_default();
        let is_wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
        if is_wide && !["portable", "avx2", "avx2vnni"].contains(&cap.as_str()) {
            let has_int8 = cap != "avx512" && has!("avx512vnni");
            return Features {
                set: InstructionSet::Avx512,
                has_int8,
                has_bf16: has_int8 && has!("avx512bf16"),
            };
        }
        if cap != "portable" && has!("avx2") && has!("fma") {
            return Features {
                set: InstructionSet::Avx2,
                has_int8: cap != "avx2" && has!("avxvnni"),
                has_bf16: false,
            };
        }
    }
    Features {
        set: InstructionSet::Portable,
        has_int8: false,
        has_bf16: false,
    }
}

/// Returns the features in use, which are detected on the first call.
pub(crate) fn features() -> Features {
    static FEATURES: LazyLock<Features> = LazyLock::new(detect);
    *FEATURES
}

/// Returns the name of the instruction set in use: "avx512vnni", "avx512", "avx2vnni", "avx2",
/// "neon" or "portable".
pub fn instruction_set() -> &'static str {
    match (features().set, features().has_int8) {
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx512, true) => "avx512vnni",
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx512, false) => "avx512",
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx2, true) => "avx2vnni",
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx2, false) => "avx2",
        (InstructionSet::Portable, _) if cfg!(target_arch = "aarch64") => "neon",
        (InstructionSet::Portable, _) => "portable",
    }
}

/// Returns whether GEMMs of 16-bit integers are faster than those of floats.
pub fn has_int16() -> bool {
    features().set != InstructionSet::Portable
}

/// Returns whether GEMMs can run in bfloat16.
pub fn has_bf16() -> bool {
    features().has_bf16
}

/// Turns `fn name<V>(..)`, where `V` is a [`Vector`](super::Vector), into a plain function that
/// runs the body as compiled for the selected instruction set. A body that is a simple loop may
/// ignore `V`: the compiler vectorizes it.
macro_rules! multiversion {
    ($(#[$meta:meta])* $visibility:vis fn $name:ident<$vector:ident>($($argument:ident: $type:ty),* $(,)?)
        $(-> $result:ty)? $body:block) => {
        $(#[$meta])*
        $visibility fn $name($($argument: $type),*) $(-> $result)? {
            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters)]
            fn generic<$vector: $crate::simd::Vector>($($argument: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")]
            fn avx512($($argument: $type),*) $(-> $result)? {
                generic::<$crate::simd::avx512::Avx512>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            fn avx2($($argument: $type),*) $(-> $result)? {
                generic::<$crate::simd::avx2::Avx2>($($argument),*)
            }

            match $crate::simd::features().set {
                // SAFETY: `features` returns only what the processor supports.
                #[cfg(target_arch = "x86_64")]
                $crate::simd::InstructionSet::Avx512 => unsafe { avx512($($argument),*) },
                // SAFETY: `features` returns only what the processor supports.
                #[cfg(target_arch = "x86_64")]
                $crate::simd::InstructionSet::Avx2 => unsafe { avx2($($argument),*) },
                $crate::simd::InstructionSet::Portable => generic::<$crate::simd::portable::Portable>($($argument),*),
            }
        }
    };
}
pub(crate) use multiversion;
