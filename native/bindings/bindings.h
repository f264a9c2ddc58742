// What the files of Python bindings share: the types of their arguments, and a plan that owns its arrays.
//
// Arrays turn into pointers in the bindings, so that is where their shapes are checked and their owners kept alive.
#pragma once

// Every file must see the same type casters, so they are all included here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "plan.h"

namespace fleetwing::bindings {

namespace nb = nanobind;
using namespace nb::literals;

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Ids = Array<const int32_t, 1>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Arrays = std::vector<nb::ndarray<nb::ro>>;

template <class T>
std::span<T> span_of(const std::optional<Array<T, 1>>& array) {
  return array ? std::span(array->data(), array->size()) : std::span<T>();
}

// A view, with the arrays that its pointers lead into.
template <class View>
struct Owned {
  View view;
  Arrays arrays;
};

using RowsArg = const Owned<Buffer>&;
using OptionalRowsArg = const Owned<Buffer>*;
using MatrixArg = const Owned<Matrix>&;
using StackArg = const std::vector<Owned<Matrix>>&;
using OptionalVector = std::optional<Vector>;

// A plan that keeps alive the arrays it reads. `keep` turns an argument from Python into the form that an op takes.
struct OwningPlan : Plan {
  using Plan::Plan;
  Arrays arrays;
  std::map<int, Arrays> adapter_arrays;

  template <class View>
  View keep(const Owned<View>& owned) {
    arrays.insert(arrays.end(), owned.arrays.begin(), owned.arrays.end());
    return owned.view;
  }

  std::vector<Matrix> keep(StackArg stack) {
    std::vector<Matrix> parts;
    for (MatrixArg part : stack) parts.push_back(keep(part));
    return parts;
  }

  std::optional<Buffer> keep(OptionalRowsArg buffer) { return buffer ? std::optional(keep(*buffer)) : std::nullopt; }

  template <class T>
  std::span<T> keep(const Array<T, 1>& vector) {
    arrays.emplace_back(vector);
    return {vector.data(), vector.size()};
  }

  std::span<const float> keep(const OptionalVector& vector) {
    return vector ? keep(*vector) : std::span<const float>();
  }

  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  T keep(T setting) {
    return setting;
  }
};

// Each adds its part of the module. A type must be bound before a function that names it, so the order matters.
void bind_formats(nb::module_& m);
void bind_context(nb::module_& m);
void bind_attention_options(nb::module_& m);
void bind_plan(nb::module_& m);
void bind_ops(nb::class_<OwningPlan>& plan);

// For `CPUContext.pack`. It returns what `CPUContext::pack` does.
bool pack(CPUContext& cpu, const WeightFormat& format, int columns, Array<const uint8_t, 2> rows, OptionalVector scales,
          Array<uint8_t, 2> panels);

}  // namespace fleetwing::bindings
