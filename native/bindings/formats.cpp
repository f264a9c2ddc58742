// Binds the weight formats, packed matrices, and the layout of KV blocks.
#include "bindings/bindings.h"
#include "formats/kv_slots.h"

namespace fleetwing::bindings {
namespace {

int groups_in(const WeightFormat& format, int columns) {
  require(columns > 0 && columns % format.column_multiple == 0, "columns must be whole groups");
  return columns / kGroup;
}

const float* input_scales(const WeightFormat& format, const OptionalVector& scales, size_t columns) {
  require(scales ? scales->size() == columns && (format.quantizer || format.stored_run) : !format.quantizer,
          "wrong input scales for this format");
  return scales ? scales->data() : nullptr;
}

void make_matrix(Owned<Matrix>* self, const WeightFormat& format, int columns, Array<const uint8_t, 2> panels,
                 OptionalVector scales, std::optional<Ids> order) {
  const int groups = groups_in(format, columns);
  require(panels.size() > 0 && panels.shape(1) == format.panel_bytes(groups), "wrong shape for this format");
  require(!order || (format.takes_input_order && int(order->size()) == columns), "wrong input order for this format");
  for (int channel : span_of(order)) require(channel >= 0 && channel < columns, "an input channel is out of range");
  const Matrix matrix{
      panels.data(),        &format, int(panels.shape(0)), groups, input_scales(format, scales, columns),
      span_of(order).data()};
  new (self) Owned<Matrix>{matrix, {}};
  self->arrays.emplace_back(panels);
  if (scales) self->arrays.emplace_back(*scales);
  if (order) self->arrays.emplace_back(*order);
}

void copy_rows(MatrixArg owned, Ids rows, Array<uint8_t, 2> target) {
  const Matrix& matrix = owned.view;
  const size_t bytes = matrix.format->panel_bytes(matrix.groups);
  require(rows.size() == target.shape(0) * kPanel && target.shape(1) == bytes, "the rows do not fit the panels");
  for (size_t index = 0; index < rows.size(); ++index) {
    const int row = rows(index);
    require(row >= 0 && row < matrix.panels * kPanel, "a row is out of range");
    matrix.format->copy_row(matrix.data + row / kPanel * bytes, row % kPanel, target.data() + index / kPanel * bytes,
                            index % kPanel, matrix.groups);
  }
}

const Quantizer& quantizer_of(const WeightFormat& format) {
  require(format.quantizer, "the format is not rotated");
  return *format.quantizer;
}

std::vector<int> levels_of(const WeightFormat& format) {
  const Quantizer& quantizer = quantizer_of(format);
  std::vector<int> levels;
  for (int code = 0; code < quantizer.code_count; ++code) levels.push_back(quantizer.level_of(code));
  return levels;
}

void rotate(const WeightFormat& format, Array<float, 2> rows) {
  const int groups = groups_in(format, int(rows.shape(1)));
  for (size_t row = 0; row < rows.shape(0); ++row) quantizer_of(format).rotate(&rows(row, 0), groups);
}

void read_codes(const WeightFormat& format, Array<const uint8_t, 2> panels, Array<uint8_t, 2> codes,
                Array<float, 1> scales) {
  const int groups = groups_in(format, int(codes.shape(1)));
  require(panels.shape(1) == format.panel_bytes(groups) && codes.shape(0) == panels.shape(0) * kPanel &&
              scales.size() == codes.shape(0),
          "the codes do not fit the panels");
  for (size_t row = 0; row < scales.size(); ++row) {
    scales(row) = quantizer_of(format).read_codes(&panels(row / kPanel, 0), groups, row % kPanel, &codes(row, 0));
  }
}

void copy_slots(KVType type, Array<const uint8_t, 1> source, Array<uint8_t, 1> target, int count) {
  const size_t pair_bytes = 2 * kTileBytes[int(type)];
  require(source.size() == target.size() && source.size() % pair_bytes == 0, "the blocks do not match");
  require(count >= 0 && count <= kTile, "a block does not have so many slots");
  copy_first_slots(type, source.size() / pair_bytes, source.data(), target.data(), count);
}

}  // namespace

bool pack(CPUContext& cpu, const WeightFormat& format, int columns, Array<const uint8_t, 2> rows, OptionalVector scales,
          Array<uint8_t, 2> panels) {
  const int groups = groups_in(format, columns);
  require(rows.shape(0) == panels.shape(0) * kPanel && rows.shape(1) == format.source_row_bytes(groups) &&
              panels.shape(1) == format.panel_bytes(groups),
          "the weights do not fit the panels");
  const float* factors = input_scales(format, scales, columns);
  nb::gil_scoped_release unlocked;
  return cpu.pack(format, rows.data(), int(panels.shape(0)), groups, factors, panels.data());
}

void bind_formats(nb::module_& m) {
  nb::class_<WeightFormat>(m, "WeightFormat",
                           "An entry of the table of weight formats; see native/formats/weight_format.h.")
      .def_ro("name", &WeightFormat::name)
      .def_ro("holds", &WeightFormat::holds)
      .def_ro("stored_run", &WeightFormat::stored_run)
      .def_ro("column_multiple", &WeightFormat::column_multiple)
      .def_prop_ro("is_rotated", [](const WeightFormat& self) { return self.quantizer != nullptr; })
      .def_prop_ro("levels", levels_of, "The level that each code of a rotated format stands for.")
      .def("rotate", rotate, "rows"_a.noconvert())
      .def("read_codes", read_codes, "panels"_a, "codes"_a.noconvert(), "scales"_a.noconvert(), Unlocked())
      .def_ro("takes_input_order", &WeightFormat::takes_input_order)
      .def_prop_ro("cheap_rows", [](const WeightFormat& self) { return self.product.cheap_rows; })
      .def_prop_ro("can_be_table", [](const WeightFormat& self) { return self.unpack_row != nullptr; })
      .def(
          "panel_bytes",
          [](const WeightFormat& self, int columns) { return self.panel_bytes(groups_in(self, columns)); }, "columns"_a)
      .def("__repr__", [](const WeightFormat& self) { return std::string("<WeightFormat ") + self.name + ">"; });
  m.def(
      "weight_formats",
      [](const std::string& instruction_set) {
        std::map<std::string, const WeightFormat*> table;
        for (const WeightFormat& format : weight_formats(kernels_for(instruction_set))) table[format.name] = &format;
        return table;
      },
      "instruction_set"_a, nb::rv_policy::reference);
  nb::class_<Owned<Matrix>>(m, "Matrix", "A view of packed weights.")
      .def("__init__", make_matrix, "format"_a, "columns"_a, "panels"_a, "input_scales"_a.none(),
           "input_order"_a = nb::none())
      .def("copy_rows", copy_rows, "rows"_a, "panels"_a.noconvert());
  m.def("tile_bytes", [](KVType type) { return kTileBytes[int(type)]; });
  m.def("copy_slots", copy_slots, "type"_a, "source"_a, "target"_a.noconvert(), "count"_a);
}

}  // namespace fleetwing::bindings
