#include "client/cli/jobs/survey.h"

#include <algorithm>
#include <iterator>

#include "client/cpp/api/targets.h"

namespace fanfold::cli {

Surveyor::Surveyor(const Connection& connection, const ListJobsOptions& options)
    : options_(options) {
  const ClientOptions client_options = connection.Options();
  for (const std::string& target : internal::SplitTargets(connection.target)) {
    clients_.push_back(internal::ClientWithoutInfo::Connect(target, client_options));
  }
}

Survey Surveyor::Ask() {
  Survey survey;
  for (Client& client : clients_) {
    try {
      std::ranges::move(client.ListJobs(options_), std::back_inserter(survey.jobs));
      survey.any_answered = true;
    } catch (const Error& error) {
      survey.errors.push_back(error);
    }
  }
  return survey;
}

}  // namespace fanfold::cli
