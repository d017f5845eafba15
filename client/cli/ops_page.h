// The text of docs/ops.md, whose tables are generated from the op table.

#ifndef FANFOLD_CLIENT_CLI_OPS_PAGE_H_
#define FANFOLD_CLIENT_CLI_OPS_PAGE_H_

#include <string_view>

namespace fanfold::cli {

extern const std::string_view kOpsPage;

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_OPS_PAGE_H_
