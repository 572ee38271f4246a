//! Runs kernels in the default floating-point environment, whatever the caller has set.
//!
//! Machine-learning programs often flush subnormals to zero. A rank that reduced that way would
//! disagree with its peers. Rust code may not change the environment, because the compiler moves
//! arithmetic freely across such a change. So one assembly block switches, calls the kernel and
//! switches back, and no arithmetic lies on the wrong side.

pub(super) use arch::{call_in_default, is_default};

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;

    use crate::backend::cpu::kernel::isa::Kernel;

    /// Round to nearest, keep subnormals, mask all exceptions.
    const DEFAULT: u32 = 0x1f80;
    /// The sticky exception flags, which do not affect results.
    const FLAGS: u32 = 0x3f;

    #[inline]
    fn mxcsr() -> u32 {
        let mut word = 0;
        // SAFETY: writes four bytes to `word`, and changes nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        word
    }

    /// Whether this thread rounds to nearest, keeps subnormals and does not trap.
    #[inline]
    pub(in crate::backend::cpu::kernel) fn is_default() -> bool {
        mxcsr() & !FLAGS == DEFAULT
    }

    /// Calls `kernel` in the default environment, and then restores the caller's.
    ///
    /// # Safety
    ///
    /// As for [`Kernel`].
    #[cold]
    pub(in crate::backend::cpu::kernel) unsafe fn call_in_default(
        kernel: Kernel,
        into: *mut u8,
        a: *const u8,
        b: *const u8,
        elems: usize,
        ranks: u32,
    ) {
        let saved = mxcsr();
        // Loading is much slower on some CPUs if it changes the flags, so they are carried over.
        let words = [DEFAULT | (saved & FLAGS), saved];
        // SAFETY: a System V call with the kernel's five arguments, on a stack that `asm!` keeps
        // aligned for calls. The kernel preserves r12 and cannot unwind, so MXCSR is restored.
        unsafe {
            asm!(
                "ldmxcsr [r12]",
                "call {kernel}",
                "ldmxcsr [r12 + 4]",
                kernel = in(reg) kernel,
                in("r12") words.as_ptr(),
                in("rdi") into,
                in("rsi") a,
                in("rdx") b,
                in("rcx") elems,
                in("r8") ranks,
                clobber_abi("sysv64"),
            );
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use std::arch::asm;

    use crate::backend::cpu::kernel::isa::Kernel;

    #[inline]
    fn fpcr() -> u64 {
        let word;
        // SAFETY: reads a register that user code may always read.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nomem, nostack, preserves_flags)) };
        word
    }

    /// Whether this thread rounds to nearest, keeps subnormals and does not trap.
    #[inline]
    pub(in crate::backend::cpu::kernel) fn is_default() -> bool {
        fpcr() == 0
    }

    /// Calls `kernel` in the default environment, and then restores the caller's.
    ///
    /// # Safety
    ///
    /// As for [`Kernel`].
    #[cold]
    pub(in crate::backend::cpu::kernel) unsafe fn call_in_default(
        kernel: Kernel,
        into: *mut u8,
        a: *const u8,
        b: *const u8,
        elems: usize,
        ranks: u32,
    ) {
        // SAFETY: a C call with the kernel's five arguments. The kernel preserves x20 and cannot
        // unwind, so FPCR is restored.
        unsafe {
            asm!(
                "msr fpcr, xzr",
                "blr {kernel}",
                "msr fpcr, x20",
                kernel = in(reg) kernel,
                in("x20") fpcr(),
                in("x0") into,
                in("x1") a,
                in("x2") b,
                in("x3") elems,
                in("x4") ranks,
                clobber_abi("C"),
            );
        }
    }
}

/// Other architectures run in the caller's environment, which Rust assumes to be the default.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    use crate::backend::cpu::kernel::isa::Kernel;

    pub(in crate::backend::cpu::kernel) fn is_default() -> bool {
        true
    }

    /// # Safety
    ///
    /// As for [`Kernel`].
    pub(in crate::backend::cpu::kernel) unsafe fn call_in_default(
        kernel: Kernel,
        into: *mut u8,
        a: *const u8,
        b: *const u8,
        elems: usize,
        ranks: u32,
    ) {
        // SAFETY: the caller vouches for the operands.
        unsafe { kernel(into, a, b, elems, ranks) }
    }
}
