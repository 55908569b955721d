// SPDX-License-Identifier: GPL-2.0
/*
 * Lets a test be a kernel consumer of ib_cm or iw_cm, with no rdma_cm between.
 *
 * Each open of cm_shell in debugfs is a session. A write runs commands, one to
 * a line, and fails with the error of the first that fails. A read returns log
 * lines, "NUMBER WHAT key=value...". lib/cm_shell.py is the other side.
 */

#include <linux/debugfs.h>
#include <linux/delay.h>
#include <linux/inet.h>
#include <linux/module.h>
#include <linux/nsproxy.h>

#include "cm_shell.h"

#define FIRST_CHILD 1000000
#define LOG_SIZE SZ_1M
#define RESOLVE_MS 20000

static const char *const event_names[EVENTS] = {
	"request", "established", "rejected", "failed", "closed", "other",
};

static const char *const action_names[ACTIONS] = {
	"accept", "block", "destroy_listener", "destroy", "fail",
};

static struct workqueue_struct *reclaim_queue;
static struct dentry *shell_file;

void shell_log(struct session *session, const char *format, ...)
{
	char line[512];
	va_list args;
	int len;

	va_start(args, format);
	len = vscnprintf(line, sizeof(line), format, args);
	va_end(args);
	line[len++] = '\n';
	WARN_ON_ONCE(kfifo_in_spinlocked(&session->log, line, len, &session->log_lock) != len);
	wake_up(&session->log_wait);
}

int shell_number(const char *word)
{
	int number;

	return kstrtoint(word, 0, &number) ? 0 : number;
}

int shell_address(const char *host, const char *port, struct sockaddr_storage *address)
{
	memset(address, 0, sizeof(*address));
	return inet_pton_with_scope(&init_net, AF_UNSPEC, host, port, address);
}

/* Makes the QP on first use. Returns its number, or an error. */
int shell_qp_number(struct end *end)
{
	struct session *session = end->session;
	struct ib_qp_init_attr attr = {
		.send_cq = session->cq,
		.recv_cq = session->cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IB_QPT_RC,
		.port_num = 1,
	};
	struct ib_qp *qp;

	if (session->mock)
		return end->number;
	if (!end->qp) {
		qp = ib_create_qp(session->pd, &attr);
		if (IS_ERR(qp))
			return PTR_ERR(qp);
		end->qp = qp;
	}
	return end->qp->qp_num;
}

static struct end *add_end(struct session *session, struct xa_limit numbers)
{
	struct end *end = kzalloc_obj(*end);

	if (!end)
		return NULL;
	end->session = session;
	init_completion(&end->released);
	if (xa_alloc(&session->ends, &end->number, end, numbers, GFP_KERNEL)) {
		kfree(end);
		return NULL;
	}
	return end;
}

static void check(struct end *end, bool broken, const char *promise)
{
	if (broken)
		shell_log(end->session, "%u violation promise=%s", end->number, promise);
}

struct end *shell_child(struct end *listener, void *id)
{
	struct end *end = add_end(listener->session, XA_LIMIT(FIRST_CHILD, INT_MAX));

	if (end) {
		end->listener = listener;
		end->id = id;
		memcpy(end->actions, listener->actions, sizeof(end->actions));
	}
	return end;
}

/* Of the ways to destroy an id, only the first that is tried may be taken. */
static bool doom(struct end *end)
{
	return end->id && !atomic_xchg(&end->doomed, 1);
}

static void destroy(struct end *end)
{
	if (!doom(end))
		return;
	end->session->ops->destroy(end);
	WRITE_ONCE(end->destroyed, true);
	shell_log(end->session, "%u destroyed", end->number);
}

int shell_handle(struct end *end, enum shell_event event, int status,
		 const char *data, size_t len, const char *more)
{
	unsigned long actions = READ_ONCE(end->actions[event]);
	struct session *session = end->session;
	int verdict = 0;

	check(end, atomic_inc_return(&end->handlers) != 1, "one_handler_at_a_time");
	if (event != OTHER)
		shell_log(session, "%u %s status=%d data=%.*s %s", end->number,
			  event_names[event], status, (int)len, len ? data : "", more);
	if (actions & BIT(ACCEPT))
		check(end, session->ops->accept(end, ""), "accept_in_handler");
	if (actions & BIT(BLOCK))
		wait_for_completion(&end->released);

	check(end, READ_ONCE(end->destroyed), "no_handler_after_destroy");
	if (event == REQUEST)
		check(end, READ_ONCE(end->listener->destroyed), "no_request_after_destroy");
	if (actions & BIT(DESTROY_LISTENER))
		destroy(end->listener);
	if (actions & BIT(DESTROY))
		destroy(end);
	if ((actions & BIT(FAIL)) && doom(end)) {
		WRITE_ONCE(end->destroyed, true);
		verdict = -ECANCELED;
	}
	atomic_dec(&end->handlers);
	return verdict;
}

struct destroy_work {
	struct work_struct work;
	struct end *end;
};

static void destroy_worker(struct work_struct *work)
{
	destroy(container_of(work, struct destroy_work, work)->end);
}

static void destroy_for_reclaim(struct end *end)
{
	struct destroy_work request = { .end = end };

	INIT_WORK_ONSTACK(&request.work, destroy_worker);
	queue_work(reclaim_queue, &request.work);
	flush_work(&request.work);
	destroy_work_on_stack(&request.work);
}

static int route_handler(struct rdma_cm_id *id, struct rdma_cm_event *event)
{
	struct session *session = id->context;

	complete(&session->route_step);
	return 0;
}

/* Lets rdma_cm find the device, and for ib_cm the path, from the address to itself. */
static int attach_device(struct session *session)
{
	struct sockaddr *address = (struct sockaddr *)&session->address;
	struct rdma_cm_id *route;
	int err;

	route = rdma_create_id(current->nsproxy->net_ns, route_handler, session,
			       RDMA_PS_TCP, IB_QPT_RC);
	if (IS_ERR(route))
		return PTR_ERR(route);
	session->route = route;

	err = rdma_resolve_addr(route, address, address, RESOLVE_MS);
	if (err)
		return err;
	wait_for_completion(&session->route_step);
	err = rdma_resolve_route(route, RESOLVE_MS);
	if (err)
		return err;
	wait_for_completion(&session->route_step);

	session->device = route->device;
	session->pd = ib_alloc_pd(route->device, 0);
	if (IS_ERR(session->pd))
		return PTR_ERR(session->pd);
	session->cq = ib_alloc_cq(route->device, NULL, 16, 0, IB_POLL_DIRECT);
	if (IS_ERR(session->cq))
		return PTR_ERR(session->cq);
	session->ops = rdma_cap_iw_cm(route->device, 1) ? &shell_iw_ops : &shell_ib_ops;
	return 0;
}

/* attach ADDRESS [mock | mock_keep_port] */
static int attach(struct session *session, const char *host, const char *mock)
{
	int err = shell_address(host, "0", &session->address);

	if (err)
		return err;
	if (*mock)
		return mock_attach(session, !strcmp(mock, "mock_keep_port"));
	return attach_device(session);
}

static int create(struct session *session, u32 number)
{
	struct end *end = add_end(session, XA_LIMIT(number, number));
	void *id;

	if (!end)
		return -ENOMEM;
	id = session->ops->create(end);
	if (IS_ERR(id))
		return PTR_ERR(id);
	end->id = id;
	return 0;
}

static int add_action(struct end *end, const char *event_name, const char *action_name)
{
	int event = match_string(event_names, EVENTS, event_name);
	int action = match_string(action_names, ACTIONS, action_name);

	if (event < 0 || action < 0)
		return -EBADRQC;
	set_bit(action, &end->actions[event]);
	return 0;
}

static int log_qp_attr(struct end *end, enum ib_qp_state state)
{
	struct ib_qp_attr attr = { .qp_state = state };
	int mask, err;

	err = end->session->ops->qp_attr(end, &attr, &mask);
	if (!err)
		shell_log(end->session, "%u qp_attr mask=%d access=%d", end->number, mask,
			  attr.qp_access_flags);
	return err;
}

static int run(struct session *session, const struct command *command)
{
	const char *const *word = command->word;
	const struct cm_ops *ops = session->ops;
	const char *verb = word[0];
	struct end *end;

	if (!ops)
		return strcmp(verb, "attach") ? -ENODEV : attach(session, word[1], word[2]);
	if (!strcmp(verb, "create"))
		return create(session, shell_number(word[1]));
	if (!strcmp(verb, "delay")) {
		fsleep(shell_number(word[1]));
		return 0;
	}

	end = xa_load(&session->ends, shell_number(word[1]));
	if (!end)
		return -ENOENT;
	if (!strncmp(verb, "mock_", 5))
		return session->mock ? mock_command(end, command) : -ENODEV;
	if (!strcmp(verb, "release")) {
		complete_all(&end->released);
		return 0;
	}
	if (!end->id || atomic_read(&end->doomed))
		return -ESTALE;

	if (!strcmp(verb, "on"))
		return add_action(end, word[2], word[3]);
	if (!strcmp(verb, "listen"))
		return ops->listen(end, shell_number(word[2]), shell_number(word[3]));
	if (!strcmp(verb, "connect"))
		return ops->connect(end, shell_number(word[2]), shell_number(word[3]), word[4]);
	if (!strcmp(verb, "accept"))
		return ops->accept(end, word[2]);
	if (!strcmp(verb, "reject"))
		return ops->reject(end, word[2]);
	if (!strcmp(verb, "disconnect"))
		return ops->disconnect(end);
	if (!strcmp(verb, "qp_attr"))
		return log_qp_attr(end, shell_number(word[2]));
	if (!strcmp(verb, "destroy"))
		destroy(end);
	else if (!strcmp(verb, "destroy_for_reclaim"))
		destroy_for_reclaim(end);
	else
		return -EBADRQC;
	return 0;
}

static ssize_t shell_write(struct file *file, const char __user *buffer, size_t len, loff_t *pos)
{
	char *text __free(kfree) = memdup_user_nul(buffer, len);
	struct command command;
	char *rest = text, *line;
	int err = 0, i;

	if (IS_ERR(text))
		return PTR_ERR(text);
	while (!err && (line = strsep(&rest, "\n"))) {
		for (i = 0; i < WORDS; i++)
			command.word[i] = strsep(&line, " ") ?: "";
		err = run(file->private_data, &command);
	}
	return err ?: len;
}

/* Waits only briefly, and may return nothing. */
static ssize_t shell_read(struct file *file, char __user *buffer, size_t len, loff_t *pos)
{
	struct session *session = file->private_data;
	unsigned int copied;

	wait_event_timeout(session->log_wait, !kfifo_is_empty(&session->log), HZ / 20);
	return kfifo_to_user(&session->log, buffer, len, &copied) ?: copied;
}

static int shell_open(struct inode *inode, struct file *file)
{
	struct session *session = kzalloc_obj(*session);

	if (!session)
		return -ENOMEM;
	if (kfifo_alloc(&session->log, LOG_SIZE, GFP_KERNEL)) {
		kfree(session);
		return -ENOMEM;
	}
	xa_init_flags(&session->ends, XA_FLAGS_ALLOC);
	init_completion(&session->route_step);
	spin_lock_init(&session->log_lock);
	init_waitqueue_head(&session->log_wait);
	file->private_data = session;
	return stream_open(inode, file);
}

static int shell_release(struct inode *inode, struct file *file)
{
	struct session *session = file->private_data;
	unsigned long number;
	struct end *end;

	xa_for_each(&session->ends, number, end) {
		memset(end->actions, 0, sizeof(end->actions));
		complete_all(&end->released);
	}
	/* Listeners come before their children, so no end is added behind us. */
	xa_for_each(&session->ends, number, end)
		destroy(end);
	if (session->mock)
		mock_detach(session);
	xa_for_each(&session->ends, number, end)
		if (end->qp)
			ib_destroy_qp(end->qp);
	xa_for_each(&session->ends, number, end)
		kfree(end);
	xa_destroy(&session->ends);

	if (!IS_ERR_OR_NULL(session->cq))
		ib_free_cq(session->cq);
	if (!IS_ERR_OR_NULL(session->pd))
		ib_dealloc_pd(session->pd);
	if (session->route)
		rdma_destroy_id(session->route);
	kfifo_free(&session->log);
	kfree(session);
	return 0;
}

static const struct file_operations shell_fops = {
	.owner = THIS_MODULE,
	.open = shell_open,
	.read = shell_read,
	.write = shell_write,
	.release = shell_release,
};

static int __init shell_init(void)
{
	reclaim_queue = alloc_workqueue("cm_shell", WQ_UNBOUND | WQ_MEM_RECLAIM, 0);
	if (!reclaim_queue)
		return -ENOMEM;
	shell_file = debugfs_create_file("cm_shell", 0600, NULL, NULL, &shell_fops);
	return 0;
}

static void __exit shell_exit(void)
{
	debugfs_remove(shell_file);
	destroy_workqueue(reclaim_queue);
}

module_init(shell_init);
module_exit(shell_exit);
MODULE_DESCRIPTION("Scripted consumer of the RDMA connection managers, for tests");
MODULE_LICENSE("GPL");
