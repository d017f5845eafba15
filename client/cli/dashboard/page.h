// The dashboard's files, which are built into the tool.

#ifndef FANFOLD_CLIENT_CLI_DASHBOARD_PAGE_H_
#define FANFOLD_CLIENT_CLI_DASHBOARD_PAGE_H_

#include <string_view>

namespace fanfold::cli {

extern const std::string_view kDashboardHtml, kDashboardCss, kDashboardJs;

}  // namespace fanfold::cli

#endif  // FANFOLD_CLIENT_CLI_DASHBOARD_PAGE_H_
