//! An assembler for the few BPF instructions that the trace uses.

use std::collections::HashMap;

use super::bpf::Map;

// Registers: the result, four arguments, four that calls preserve, and the top of the stack.
pub(super) const R0: u8 = 0;
pub(super) const R1: u8 = 1;
pub(super) const R2: u8 = 2;
const R3: u8 = 3;
const R4: u8 = 4;
pub(super) const R6: u8 = 6;
pub(super) const R7: u8 = 7;
pub(super) const R8: u8 = 8;
pub(super) const R9: u8 = 9;
pub(super) const STACK: u8 = 10;
// The kernel's helpers.
pub(super) const LOOKUP: i32 = 1;
const UPDATE: i32 = 2;
pub(super) const DELETE: i32 = 3;
pub(super) const NOW: i32 = 5;
pub(super) const PID_AND_THREAD: i32 = 14;
pub(super) const UID_AND_GID: i32 = 15;
pub(super) const NAME: i32 = 16;
// Conditions of a jump.
pub(super) const IS: u8 = 0x15;
pub(super) const IS_NOT: u8 = 0x55;

#[derive(Default)]
pub(super) struct Program {
    instructions: Vec<[u8; 8]>,
    labels: HashMap<&'static str, usize>,
    jumps: Vec<(usize, &'static str)>,
}

impl Program {
    fn emit(&mut self, opcode: u8, to: u8, from: u8, offset: i16, value: i32) -> &mut Self {
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), value.to_ne_bytes());
        self.instructions.push([opcode, registers, a, b, c, d, e, f]);
        self
    }

    pub(super) fn set(&mut self, to: u8, value: i32) -> &mut Self {
        self.emit(0xb7, to, 0, 0, value)
    }

    pub(super) fn copy(&mut self, to: u8, from: u8) -> &mut Self {
        self.emit(0xbf, to, from, 0, 0)
    }

    pub(super) fn high_half(&mut self, register: u8) -> &mut Self {
        self.emit(0x77, register, 0, 0, 32)
    }

    /// Loads four bytes.
    pub(super) fn load(&mut self, to: u8, base: u8, offset: i16) -> &mut Self {
        self.emit(0x61, to, base, offset, 0)
    }

    /// Stores four bytes on the stack.
    pub(super) fn store(&mut self, place: i16, from: u8) -> &mut Self {
        self.emit(0x63, STACK, from, place, 0)
    }

    pub(super) fn store_wide(&mut self, place: i16, from: u8) -> &mut Self {
        self.emit(0x7b, STACK, from, place, 0)
    }

    /// Takes the address of a place on the stack.
    pub(super) fn point(&mut self, to: u8, place: i16) -> &mut Self {
        self.copy(to, STACK).emit(0x07, to, 0, 0, place.into())
    }

    pub(super) fn call(&mut self, helper: i32) -> &mut Self {
        self.emit(0x85, 0, 0, 0, helper)
    }

    pub(super) fn on_map(&mut self, helper: i32, map: &Map, key: i16) -> &mut Self {
        const BY_DESCRIPTOR: u8 = 1;
        self.emit(0x18, R1, BY_DESCRIPTOR, 0, map.number()).emit(0, 0, 0, 0, 0);
        self.point(R2, key).call(helper)
    }

    pub(super) fn update(&mut self, map: &Map, key: i16, value: i16) -> &mut Self {
        self.point(R3, value).set(R4, 0).on_map(UPDATE, map, key)
    }

    pub(super) fn jump(
        &mut self,
        condition: u8,
        register: u8,
        value: i32,
        to: &'static str,
    ) -> &mut Self {
        self.jumps.push((self.instructions.len(), to));
        self.emit(condition, register, 0, 0, value)
    }

    pub(super) fn jump_by(
        &mut self,
        condition: u8,
        register: u8,
        other: u8,
        to: &'static str,
    ) -> &mut Self {
        self.jumps.push((self.instructions.len(), to));
        self.emit(condition | 0x08, register, other, 0, 0)
    }

    pub(super) fn label(&mut self, name: &'static str) -> &mut Self {
        self.labels.insert(name, self.instructions.len());
        self
    }

    /// Ends the program at the label `end`. It returns 1, since 0 would hide the event from every
    /// other user of the tracepoint.
    pub(super) fn finish(mut self) -> Vec<[u8; 8]> {
        self.label("end").set(R0, 1).emit(0x95, 0, 0, 0, 0);
        for (from, to) in self.jumps {
            let distance = (self.labels[to] - from - 1) as i16;
            self.instructions[from][2..4].copy_from_slice(&distance.to_ne_bytes());
        }
        self.instructions
    }
}
