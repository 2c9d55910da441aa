//! Store-to-load forwarding: recently written values are read from registers instead of memory.

use std::collections::BTreeMap;

use storm_ir::layout::ModelLayout;
use storm_ir::plan::{Address, SETTING_SLOT_COUNT, Space};
use storm_numerics::simd::MAX_LANES;

use crate::vector_ir::{IrBuilder, LaneContents, MemoryOperand, Opcode, TracedValue};

/// Up to one vector of consecutive elements. A single element is broadcast to every lane.
#[derive(Clone, Copy)]
struct CachedVector<'c> {
    value: TracedValue<'c>,
    lane_count: usize,
    /// Whether the store to memory has been deferred.
    is_dirty: bool,
}

pub(crate) struct StoreCache<'c> {
    builder: &'c IrBuilder,
    model: &'c ModelLayout,
    entries: BTreeMap<Address, CachedVector<'c>>,
}

impl<'c> StoreCache<'c> {
    pub(crate) fn new(builder: &'c IrBuilder, model: &'c ModelLayout) -> Self {
        Self { builder, model, entries: BTreeMap::new() }
    }

    pub(crate) fn read_vector(&mut self, address: Address, lane_count: usize) -> TracedValue<'c> {
        if address.space == Space::Constants {
            let values = &self.model.constants[address.offset..][..lane_count];
            if values.iter().all(|value| value.to_bits() == values[0].to_bits()) {
                return self.builder.emit_splat(values[0].to_bits());
            }
            return self
                .builder
                .emit_constant(std::array::from_fn(|i| values.get(i).map_or(0, |v| v.to_bits())));
        }
        let covering = self
            .entries
            .range(..=address)
            .next_back()
            .filter(|&(&start, cached)| address + lane_count <= start + cached.lane_count);
        match covering {
            Some((_, cached)) if cached.value.contents() == LaneContents::AllEqual => cached.value,
            Some((&start, cached))
                if start == address && (lane_count > 1 || cached.lane_count == 1) =>
            {
                cached.value
            }
            None if address.space == Space::Temporaries && address.offset < SETTING_SLOT_COUNT => {
                let value = self.builder.emit_load(address.into(), 1);
                self.entries
                    .insert(address, CachedVector { value, lane_count: 1, is_dirty: false });
                value
            }
            _ => self.builder.emit_load(self.materialize_operand(address, lane_count), lane_count),
        }
    }

    /// Emits the deferred stores that overlap the range, and returns its memory operand.
    pub(crate) fn materialize_operand(
        &mut self,
        address: Address,
        lane_count: usize,
    ) -> MemoryOperand {
        let search_start = address.space.get_address(address.offset.saturating_sub(MAX_LANES - 1));
        for (&start, cached) in self.entries.range_mut(search_start..address + lane_count) {
            if start + cached.lane_count > address && std::mem::take(&mut cached.is_dirty) {
                self.builder.emit_effect(
                    Opcode::Store { destination: start.into(), lane_count: cached.lane_count },
                    &[cached.value.id],
                );
            }
        }
        address.into()
    }

    /// With `should_cache`, later reads reuse `value`. Caching long slices would only cause spills.
    pub(crate) fn write_vector(
        &mut self,
        address: Address,
        lane_count: usize,
        value: TracedValue<'c>,
        should_cache: bool,
    ) {
        if self.entries.get(&address).is_some_and(|cached| cached.lane_count <= lane_count) {
            self.entries.remove(&address);
        }
        let destination = self.materialize_operand(address, lane_count);
        let search_start = address.space.get_address(address.offset.saturating_sub(MAX_LANES - 1));
        self.entries
            .extract_if(search_start..address + lane_count, |&start, cached| {
                start + cached.lane_count > address
            })
            .for_each(drop);
        // Stores of plan-local values are deferred until a read from memory requires them.
        let is_local = address.space == Space::RowValues
            || (address.space == Space::Temporaries && address.offset >= SETTING_SLOT_COUNT);
        if should_cache {
            self.entries.insert(address, CachedVector { value, lane_count, is_dirty: is_local });
        }
        if !(should_cache && is_local) {
            self.builder.emit_effect(Opcode::Store { destination, lane_count }, &[value.id]);
        }
    }

    /// Emits all deferred stores and clears the cache. Required before a call or a loop boundary.
    pub(crate) fn flush(&mut self) {
        for (address, CachedVector { value, lane_count, is_dirty }) in
            std::mem::take(&mut self.entries)
        {
            if is_dirty {
                self.builder.emit_effect(
                    Opcode::Store { destination: address.into(), lane_count },
                    &[value.id],
                );
            }
        }
    }

    /// Discards the entries in `space`, including deferred stores. Their values must be dead.
    pub(crate) fn discard_space(&mut self, space: Space) {
        self.entries.retain(|address, _| address.space != space);
    }
}
