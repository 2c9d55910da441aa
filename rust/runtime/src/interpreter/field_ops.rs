//! The ops that read a field. Dense rows go to the kernels of the [`Block`].

use fearless_simd::Simd;
use storm_ir::plan::{Accumulation, Address, FieldRead, Operand, Space};

use super::{Block, Interpreter};
use crate::kernels::value::Value;

impl<S: Simd, V: Value, B: Block<Value = V>> Interpreter<'_, S, B> {
    #[inline(always)]
    fn get_index(&self, field: usize, position: usize) -> usize {
        let (field, row) = self.block.get_source(field, position);
        field.get_index(row)
    }

    /// Calls `visit` with the column and value of each stored element of a sparse row.
    #[inline(always)]
    fn for_each_nonzero(&self, field: usize, position: usize, visit: impl FnMut(usize, f64)) {
        let (field, row) = self.block.get_source(field, position);
        if let Some(csr_index) = &field.csr_index {
            field.for_each_nonzero(csr_index, row, visit);
        }
    }

    #[inline(always)]
    pub(super) fn load_field(&self, destination: Operand, read: FieldRead) {
        if !self.block.is_sparse(read.field) {
            return self.block.load_rows(read, self.get_cells(destination.address));
        }
        self.block.prefetch_rows(read);
        let (destination, stride) =
            (self.fill_operand(destination, 0.0), self.block.element_stride());
        for position in 0..self.block.row_count() {
            self.for_each_nonzero(
                read.field,
                position,
                #[inline(always)]
                |column, value| {
                    let cell = &destination[column * stride + position];
                    cell.set(cell.get().add(self.simd, &V::splat(value)));
                },
            );
        }
    }

    #[inline(always)]
    pub(super) fn compute_row_dots(&self, pairs: &[(Address, Address)], read: FieldRead) {
        if !self.block.is_sparse(read.field) {
            return self.block.compute_row_dots(self.simd, self.spaces, pairs, read);
        }
        self.block.prefetch_rows(read);
        let (chunks, remainder) = pairs.as_chunks::<2>();
        for &chunk in chunks {
            self.compute_sparse_dots(chunk, read.field);
        }
        for &pair in remainder {
            self.compute_sparse_dots([pair], read.field);
        }
    }

    #[inline(always)]
    fn compute_sparse_dots<const N: usize>(&self, pairs: [(Address, Address); N], field: usize) {
        let pairs = pairs
            .map(|(weights, destination)| (self.get_cells(weights), self.get_cells(destination)));
        for position in 0..self.block.row_count() {
            // With exactly this length, the check on each column also serves as the bounds check.
            let width = self.block.get_source(field, position).0.width;
            let weights = pairs.map(|pair| &pair.0[..width]);
            let mut sums = [V::default(); N];
            self.for_each_nonzero(
                field,
                position,
                #[inline(always)]
                |column, value| {
                    for i in 0..N {
                        sums[i] = sums[i].add_product(
                            self.simd,
                            &weights[i][column].get(),
                            &V::splat(value),
                        );
                    }
                },
            );
            for i in 0..N {
                pairs[i].1[position].set(sums[i]);
            }
        }
    }

    #[inline(always)]
    pub(super) fn look_up(&self, destination: Operand, table: Address, read: FieldRead) {
        self.block.prefetch_rows(read);
        let (size, stride) = (destination.size, self.block.element_stride());
        let (destination, table) = (self.get_cells(destination.address), self.get_cells(table));
        for position in 0..self.block.row_count() {
            let table_row = &table[self.get_index(read.field, position) * size..][..size];
            for (element, value) in table_row.iter().enumerate() {
                destination[element * stride + position].set(value.get());
            }
        }
    }

    #[inline(always)]
    pub(super) fn encode_one_hot(&self, destination: Operand, read: FieldRead) {
        self.block.prefetch_rows(read);
        let (destination, stride) =
            (self.fill_operand(destination, 0.0), self.block.element_stride());
        for position in 0..self.block.row_count() {
            destination[self.get_index(read.field, position) * stride + position]
                .set(V::splat(1.0));
        }
    }

    /// Reduces the rows into the target of `accumulation`.
    #[inline(always)]
    pub(super) fn accumulate(&self, accumulation: &Accumulation) {
        let Accumulation { source, outer_field, group_keys, offsets, is_contiguous, target } =
            accumulation;
        let (simd, block) = (self.simd, self.block);
        let destination = self.get_cells(if block.is_chunked() {
            Space::PartialSums.get_address(target.partial_offset)
        } else {
            target.destination
        });
        let (factors, stride) = (self.get_cells(source.address), block.element_stride());
        let is_sparse = outer_field.is_some_and(|read| block.is_sparse(read.field));
        if group_keys.is_empty() && !target.is_max && !is_sparse && stride > 1 {
            if let &Some(read) = outer_field {
                return block.accumulate_rows(simd, read, factors, (destination, offsets));
            }
            for (element, &offset) in offsets.iter().enumerate() {
                let values = &factors[element * stride..][..block.row_count()];
                destination[offset].set(destination[offset].get().add_sum(simd, values));
            }
            return;
        }
        // Row by row, because the destination can depend on the row's group.
        for read in group_keys.iter().map(|group_key| group_key.0).chain(*outer_field) {
            block.prefetch_rows(read);
        }
        for position in 0..block.row_count() {
            let mut destination = destination;
            for (read, group_stride) in group_keys {
                destination = &destination[self.get_index(read.field, position) * group_stride..];
            }
            if outer_field.is_none() && stride == 1 && *is_contiguous && !target.is_max {
                let destination = &destination[offsets[0]..][..source.size];
                let terms = [(V::splat(1.0), destination), (V::splat(1.0), factors)];
                V::combine_linearly::<S, f64, 2, 0>(simd, destination, terms, []);
                continue;
            }
            for (element, &offset) in offsets.iter().enumerate() {
                let index = element * stride + position;
                let (factor, cell) = (factors[index].get(), &destination[offset]);
                match outer_field {
                    None if target.is_max => cell.set(cell.get().select_max(simd, &factor)),
                    None => cell.set(cell.get().add(simd, &factor)),
                    Some(read) if is_sparse => {
                        let width = block.get_source(read.field, position).0.width;
                        let cells = &destination[offset..][..width];
                        self.for_each_nonzero(
                            read.field,
                            position,
                            #[inline(always)]
                            |column, value| {
                                cells[column].set(cells[column].get().add_product(
                                    simd,
                                    &factor,
                                    &V::splat(value),
                                ));
                            },
                        );
                    }
                    Some(read) => block.accumulate_row(
                        simd,
                        read.field,
                        position,
                        &factors[index..],
                        &destination[offset..],
                    ),
                }
            }
        }
    }
}
