// SPDX-License-Identifier: GPL-2.0
/*
 * One rank of a ring allreduce over Gloo's ibverbs transport, which checks every sum.
 *
 *	allreduce DEVICE SHARED_FOLDER RANK RANKS ROUNDS
 */
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include <gloo/allreduce_ring.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

int main(int argc, char **argv)
{
	if (argc != 6)
		return 2;
	int rank = std::stoi(argv[3]), ranks = std::stoi(argv[4]), rounds = std::stoi(argv[5]);
	auto device = gloo::transport::ibverbs::CreateDevice({ argv[1], 1, 1 });
	auto context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
	gloo::rendezvous::FileStore store(argv[2]);

	context->setTimeout(std::chrono::seconds(120));
	context->connectFullMesh(store, device);

	std::vector<int64_t> data(50000);
	gloo::AllreduceRing<int64_t> allreduce(context, { data.data() }, data.size());

	for (int round = 0; round < rounds; round++) {
		for (size_t at = 0; at < data.size(); at++)
			data[at] = (at + round) * (rank + 1);
		allreduce.run();
		for (size_t at = 0; at < data.size(); at++)
			if (data[at] != int64_t(at + round) * ranks * (ranks + 1) / 2)
				return 1;
		std::cout << "round " << round << " is right" << std::endl;
	}

	/*
	 * Gloo never waits for the last Write of a round, yet its destructors abort if that is not
	 * complete, and race with its completion thread. They do so on rxe too. So the ranks agree
	 * that all have finished, and end without them.
	 */
	store.set("done" + std::to_string(rank), { 1 });
	for (int other = 0; other < ranks; other++)
		store.wait({ "done" + std::to_string(other) }, context->getTimeout());
	std::quick_exit(0);
}
