//! Joins the guest from its parts, and becomes it. A pod gets files only from ConfigMaps, and one of those
//! holds 1 MiB: too little to be sure of for a static program with Rust's standard library.
#![cfg(target_os = "linux")]
#![cfg_attr(not(test), no_std, no_main)]

use core::ffi::{CStr, c_char, c_int, c_void};

const PARTS: [&CStr; 4] = [
    c"/.agentnode/parts/0",
    c"/.agentnode/parts/1",
    c"/.agentnode/parts/2",
    c"/.agentnode/parts/3",
];
const GUEST: &CStr = c"/.agentnode/scratch/guest";

// What the standard library would have linked.
#[link(name = "c")]
#[cfg_attr(
    all(target_env = "gnu", not(test)),
    link(name = "gcc_eh"),
    link(name = "gcc")
)]
unsafe extern "C" {
    fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn creat(path: *const c_char, mode: u32) -> c_int;
    fn read(fd: c_int, data: *mut c_void, length: usize) -> isize;
    fn write(fd: c_int, data: *const c_void, length: usize) -> isize;
    fn execv(path: *const c_char, arguments: *const *const c_char) -> c_int;
    fn perror(words: *const c_char);
    safe fn close(fd: c_int) -> c_int;
}

#[cfg_attr(not(test), unsafe(export_name = "main"))]
#[cfg_attr(test, expect(dead_code))]
extern "C" fn assemble(_: c_int, arguments: *const *const c_char) -> c_int {
    let mut buffer = [0u8; 64 << 10];
    // SAFETY: the paths are constants, the lengths are within `buffer`, and `arguments` is the C runtime's.
    unsafe {
        let guest = creat(GUEST.as_ptr(), 0o755);
        let is_whole = PARTS
            .iter()
            .map(|path| open(path.as_ptr(), 0))
            .take_while(|part| *part >= 0)
            .all(|part| {
                loop {
                    let count = read(part, buffer.as_mut_ptr().cast(), buffer.len());
                    if count <= 0 || write(guest, buffer.as_ptr().cast(), count as usize) != count {
                        break count == 0;
                    }
                }
            });
        if is_whole && close(guest) == 0 {
            execv(GUEST.as_ptr(), arguments);
        }
        perror(c"cannot assemble the guest".as_ptr());
    }
    1
}

#[cfg(not(test))]
#[panic_handler]
fn halt(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
