//! An interpreter for the part of classic BPF that seccomp filters here use. It panics on any other instruction.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};

const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
const AND: u32 = BPF_ALU | BPF_AND;
const JUMP: u32 = BPF_JMP | BPF_JA;
pub const IF_EQUAL: u32 = BPF_JMP | BPF_JEQ;
pub const IF_ABOVE: u32 = BPF_JMP | BPF_JGT;
const IF_AT_LEAST: u32 = BPF_JMP | BPF_JGE;
const IF_ANY_BIT: u32 = BPF_JMP | BPF_JSET;

/// The kernel's `seccomp_data`, without the instruction pointer.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub number: u32,
    pub arch: u32,
    pub args: [u64; 6],
}

pub struct Instruction {
    pub opcode: u32,
    if_true: u8,
    if_false: u8,
    pub operand: u32,
}

/// Both supported architectures are little-endian.
pub fn decode(bytes: &[u8]) -> Vec<Instruction> {
    let (instructions, []) = bytes.as_chunks::<8>() else { panic!("the program ends within an instruction") };
    let decode = |&[low, high, if_true, if_false, operand @ ..]: &[u8; 8]| Instruction {
        opcode: u16::from_le_bytes([low, high]).into(),
        if_true,
        if_false,
        operand: u32::from_le_bytes(operand),
    };
    instructions.iter().map(decode).collect()
}

/// Returns the program's verdict.
pub fn run(program: &[Instruction], call: &Call) -> u32 {
    let (mut next, mut accumulator) = (0, 0);
    loop {
        let Instruction { opcode, if_true, if_false, operand } = program[next];
        let branch = |holds| usize::from(if holds { if_true } else { if_false });
        next += 1;
        match opcode {
            LOAD => accumulator = word_at(operand, call),
            AND => accumulator &= operand,
            JUMP => next += operand as usize,
            IF_EQUAL => next += branch(accumulator == operand),
            IF_ABOVE => next += branch(accumulator > operand),
            IF_AT_LEAST => next += branch(accumulator >= operand),
            IF_ANY_BIT => next += branch(accumulator & operand != 0),
            BPF_RET => return operand,
            _ => panic!("unknown opcode {opcode:#x}"),
        }
    }
}

fn word_at(offset: u32, call: &Call) -> u32 {
    match offset {
        0 => call.number,
        4 => call.arch,
        16..64 if offset.is_multiple_of(4) => (call.args[(offset as usize - 16) / 8] >> (offset % 8 * 8)) as u32,
        _ => panic!("load from offset {offset}"),
    }
}
