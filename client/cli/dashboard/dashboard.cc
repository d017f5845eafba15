// `fanfold dashboard`, which serves one read-only page about the jobs, on loopback.

#include <civetweb.h>
#include <unistd.h>

#include <csignal>
#include <memory>

#include "client/cli/dashboard/page.h"
#include "client/cli/jobs/describe.h"
#include "client/cli/jobs/survey.h"
#include "client/cpp/fail.h"

namespace fanfold::cli {
namespace {

int Respond(mg_connection* connection, int status, const char* type, std::string_view body) {
  mg_response_header_start(connection, status);
  const auto add = [&](const char* name, const std::string& value) {
    mg_response_header_add(connection, name, value.c_str(), -1);
  };
  add("Content-Type", base::Cat(type, "; charset=utf-8"));
  add("Content-Length", base::Cat(body.size()));
  add("Cache-Control", "no-store");
  add("X-Content-Type-Options", "nosniff");
  add("Content-Security-Policy",
      "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
      "frame-ancestors 'none'");
  mg_response_header_send(connection);
  mg_write(connection, body.data(), body.size());
  return status;
}

// Another site could point a name of its own at 127.0.0.1, and so read the page through the user's
// browser. Any port is allowed, since an SSH tunnel may change it.
bool NamesLoopback(const char* host_header) {
  std::string_view host = host_header == nullptr ? "" : host_header;
  if (!host.ends_with(']')) host = host.substr(0, host.rfind(':'));
  return host == "127.0.0.1" || host == "localhost" || host == "[::1]";
}

std::string SurveyToJson(const Survey& survey) {
  Json errors = Json::array();
  for (const Error& error : survey.errors) errors.push_back(error.what());
  const Json json = {{"jobs", JobsToJson(survey.jobs)}, {"errors", errors}};
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

int Serve(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  if (!NamesLoopback(mg_get_header(connection, "Host")))
    return Respond(connection, 403, "text/plain",
                   "Open the dashboard as 127.0.0.1 or localhost.\n");
  if (std::string_view(request.request_method) != "GET")
    return Respond(connection, 405, "text/plain", "The dashboard is read-only.\n");
  const std::string_view path = request.local_uri == nullptr ? "" : request.local_uri;
  if (path == "/") return Respond(connection, 200, "text/html", kDashboardHtml);
  if (path == "/page.css") return Respond(connection, 200, "text/css", kDashboardCss);
  if (path == "/page.js") return Respond(connection, 200, "text/javascript", kDashboardJs);
  if (path != "/jobs.json") return Respond(connection, 404, "text/plain", "No such page.\n");
  return Respond(connection, 200, "application/json",
                 SurveyToJson(static_cast<Surveyor*>(request.user_data)->Ask()));
}

}  // namespace

int Dashboard(const Command& command) {
  Surveyor surveyor(
      command.connection,
      {.idle = true, .history = true, .timeout = command.call.timeout.value_or(kRefreshTimeout)});
  for (const Error& error : surveyor.Ask().errors) {
    // A server may yet come up, but it would go on refusing these credentials.
    if (error.code() == Code::kUnauthenticated || error.code() == Code::kPermissionDenied)
      throw error;
    ReportError(error);
  }
  std::signal(SIGPIPE, SIG_IGN);
  const std::string address = base::Cat("127.0.0.1:", command.port);
  const char* options[] = {"listening_ports", address.c_str(), "num_threads", "8", nullptr};
  const mg_callbacks callbacks{.begin_request = Serve};
  mg_init_library(0);
  const std::unique_ptr<mg_context, decltype(&mg_stop)> server(
      mg_start(&callbacks, &surveyor, options), mg_stop);
  if (server == nullptr)
    internal::Fail(Code::kUnavailable, "cannot listen on ", address, "; choose another --port");
  mg_server_port port{};
  mg_get_server_ports(server.get(), 1, &port);
  const std::string url = base::Cat("http://127.0.0.1:", port.port, "/");
  Report(command, {{"url", url}}, base::Cat("The dashboard is at ", url, " until Ctrl-C.\n"));
  std::cout.flush();
  while (true) pause();
}

}  // namespace fanfold::cli
