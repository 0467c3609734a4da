//! Denies the command new user namespaces, in which it would have every capability. Podman's own filter allows them.

/// As `struct sock_filter`: the operation, how far to jump if true and if false, and the operand.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Instruction(u16, u8, u8, u32);

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const IF_EQUAL: u16 = 0x15;
const IF_ANY_BIT: u16 = 0x45;
const RETURN: u16 = 0x06;
const ALLOW: u32 = 0x7fff_0000;
const NOT_PERMITTED: u32 = 0x5_0001;
const NO_SUCH_CALL: u32 = 0x5_0026;
const CLONE3: u32 = 435;
const CLONE_NEWUSER: u32 = 0x1000_0000;
const X32_BIT: u32 = 0x4000_0000;
/// x86-64, i386, AArch64 and Arm, each with its numbers for `unshare` and `clone`.
const CONVENTIONS: [(u32, u32, u32); 4] = [
    (0xc000_003e, 272, 56),
    (0x4000_0003, 310, 120),
    (0xc000_00b7, 97, 220),
    (0x4000_0028, 337, 120),
];

pub fn without_user_namespaces() -> Vec<Instruction> {
    let [number, convention, first_argument] =
        [0, 4, 16].map(|offset| Instruction(LOAD, 0, 0, offset));
    let checks = CONVENTIONS.into_iter().flat_map(|(id, unshare, clone)| {
        [
            convention,
            Instruction(IF_EQUAL, 0, 9, id),
            number,
            Instruction(AND, 0, 0, !X32_BIT),
            // Its flags are out of a filter's sight. C libraries then use `clone`.
            Instruction(IF_EQUAL, 0, 1, CLONE3),
            Instruction(RETURN, 0, 0, NO_SUCH_CALL),
            Instruction(IF_EQUAL, 1, 0, unshare),
            Instruction(IF_EQUAL, 0, 3, clone),
            first_argument,
            Instruction(IF_ANY_BIT, 0, 1, CLONE_NEWUSER),
            Instruction(RETURN, 0, 0, NOT_PERMITTED),
        ]
    });
    checks.chain([Instruction(RETURN, 0, 0, ALLOW)]).collect()
}
