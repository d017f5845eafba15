// A view of a tensor's elements.

#ifndef FANFOLD_VIEW_H_
#define FANFOLD_VIEW_H_

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

namespace fanfold {

// A std::span that shares ownership of its elements, so it may outlive the tensor that it came
// from, as it does in `for (float v : client.Get("w").values<float>())`. A plain std::span, a
// pointer or an iterator that is taken from it owns nothing.
template <typename T, size_t kExtent = std::dynamic_extent>
class View : public std::span<T, kExtent> {
  using Span = std::span<T, kExtent>;

 public:
  using Span::Span;
  View() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): any span can be assigned to a view.
  View(Span elements, std::shared_ptr<const void> owner = nullptr)
      : Span(elements), owner_(std::move(owner)) {}

  // As in std::span. Each part shares ownership too.

  View<T> first(size_t count) const { return Share(Span::first(count)); }
  View<T> last(size_t count) const { return Share(Span::last(count)); }
  View<T> subspan(size_t offset, size_t count = std::dynamic_extent) const {
    return Share(Span::subspan(offset, count));
  }

  template <size_t kCount>
  auto first() const {
    return Share(Span::template first<kCount>());
  }
  template <size_t kCount>
  auto last() const {
    return Share(Span::template last<kCount>());
  }
  template <size_t kOffset, size_t kCount = std::dynamic_extent>
  auto subspan() const {
    return Share(Span::template subspan<kOffset, kCount>());
  }

 private:
  template <size_t kPartExtent>
  View<T, kPartExtent> Share(std::span<T, kPartExtent> part) const {
    return {part, owner_};
  }

  std::shared_ptr<const void> owner_;
};

}  // namespace fanfold

// As for std::span, so that `*std::ranges::max_element(y.values<float>())` compiles.
template <typename T, size_t kExtent>
inline constexpr bool std::ranges::enable_borrowed_range<fanfold::View<T, kExtent>> = true;
template <typename T, size_t kExtent>
inline constexpr bool std::ranges::enable_view<fanfold::View<T, kExtent>> = true;

#endif  // FANFOLD_VIEW_H_
