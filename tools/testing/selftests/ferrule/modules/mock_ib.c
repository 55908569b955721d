// SPDX-License-Identifier: GPL-2.0
/*
 * An RDMA port whose fabric is a test program; see lib/mock_ib.py.
 *
 * Writing a struct mock_config to /dev/mock_ib adds the device, and closing the
 * file removes it. In between, each read returns a MAD that the port sent and
 * each write is a MAD that it receives, both as a struct mock_packet. Other
 * QPs than QP1 can be created, so that IPoIB and SRP run, but carry nothing.
 */
#include <linux/kfifo.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>

#define MOCK_GIDS	2
#define MOCK_PKEYS	2
#define MOCK_SGES	2
#define MOCK_SM_LID	1
#define MOCK_QUEUE	32768
#define MOCK_SENT_MADS	1024

enum mock_kind { MOCK_IB, MOCK_OPA, MOCK_ROCE_V1, MOCK_ROCE_V2 };

static bool refuse_sends, hold_completions;
module_param(refuse_sends, bool, 0644);
module_param(hold_completions, bool, 0644);
MODULE_PARM_DESC(hold_completions, "QP1's sends complete only with the first MAD received afterwards");

struct mock_config {
	u32 kind;
	u32 ifindex;			/* RoCE, which fills the GID table itself */
	u32 lid;
	u16 pkeys[MOCK_PKEYS];
	union ib_gid gids[MOCK_GIDS];
};

struct mock_packet {
	u32 peer_lid;
	u16 pkey_index;
	u8 sl;
	u8 has_grh;
	union ib_gid sgid;
	union ib_gid dgid;
	struct ib_mad mad;
};

struct mock_dev {
	struct ib_device ib;
	struct mock_config config;
	atomic_t last_qpn;
	wait_queue_head_t wait;
	spinlock_t lock;		/* The rest, and every CQ and QP */
	struct mock_qp *gsi;
	DECLARE_KFIFO_PTR(sent, struct mock_packet);
};

struct mock_ah {
	struct ib_ah ib;
	struct rdma_ah_attr attr;
};

struct mock_cq {
	struct ib_cq ib;
	struct list_head done;
	bool armed;
};

struct mock_qp {
	struct ib_qp ib;
	struct list_head receives;
	struct list_head held;
	enum ib_qp_state state;
};

/* On its QP's list until it completes, then on a CQ's. */
struct mock_wr {
	struct list_head entry;
	struct ib_wc wc;
	struct ib_sge buffer;
};

#define to_mock(type, object) container_of(object, struct mock_##type, ib)

static bool mock_is_roce(const struct mock_config *config)
{
	return config->kind >= MOCK_ROCE_V1;
}

static int mock_query_device(struct ib_device *ib, struct ib_device_attr *attr,
			     struct ib_udata *udata)
{
	*attr = (struct ib_device_attr) {
		.kernel_cap_flags = IBK_LOCAL_DMA_LKEY,
		.page_size_cap = PAGE_SIZE,
		.max_qp_wr = MOCK_QUEUE,
		.max_cqe = MOCK_QUEUE,
		.max_send_sge = MOCK_SGES,
		.max_recv_sge = MOCK_SGES,
		.max_qp_rd_atom = 16,
		.max_qp_init_rd_atom = 16,
		.max_pkeys = MOCK_PKEYS,
	};
	return 0;
}

static int mock_query_port(struct ib_device *ib, u32 port,
			   struct ib_port_attr *attr)
{
	struct mock_config *config = &to_mock(dev, ib)->config;

	attr->state = IB_PORT_ACTIVE;
	attr->phys_state = IB_PORT_PHYS_STATE_LINK_UP;
	attr->max_mtu = IB_MTU_2048;
	attr->active_mtu = IB_MTU_2048;
	attr->phys_mtu = 2048;
	attr->active_width = IB_WIDTH_4X;
	attr->active_speed = IB_SPEED_QDR;
	attr->gid_tbl_len = mock_is_roce(config) ? 8 : MOCK_GIDS;
	attr->pkey_tbl_len = MOCK_PKEYS;
	attr->lid = config->lid;
	attr->sm_lid = MOCK_SM_LID;
	attr->subnet_timeout = 18;
	attr->subnet_prefix = be64_to_cpu(config->gids[0].global.subnet_prefix);
	return 0;
}

static int mock_get_port_immutable(struct ib_device *ib, u32 port,
				   struct ib_port_immutable *immutable)
{
	static const u32 caps[] = {
		[MOCK_IB] = RDMA_CORE_PORT_IBA_IB,
		[MOCK_OPA] = RDMA_CORE_PORT_INTEL_OPA | RDMA_CORE_CAP_OPA_AH,
		[MOCK_ROCE_V1] = RDMA_CORE_PORT_IBA_ROCE,
		[MOCK_ROCE_V2] = RDMA_CORE_PORT_IBA_ROCE_UDP_ENCAP,
	};
	u32 kind = to_mock(dev, ib)->config.kind;
	struct ib_port_attr attr;

	mock_query_port(ib, port, &attr);
	immutable->gid_tbl_len = attr.gid_tbl_len;
	immutable->pkey_tbl_len = attr.pkey_tbl_len;
	immutable->core_cap_flags = caps[kind] & ~RDMA_CORE_CAP_IB_SMI;
	immutable->max_mad_size = kind == MOCK_OPA ? OPA_MGMT_MAD_SIZE :
						     IB_MGMT_MAD_SIZE;
	return 0;
}

static enum rdma_link_layer mock_get_link_layer(struct ib_device *ib, u32 port)
{
	if (mock_is_roce(&to_mock(dev, ib)->config))
		return IB_LINK_LAYER_ETHERNET;
	return IB_LINK_LAYER_INFINIBAND;
}

static int mock_modify_port(struct ib_device *ib, u32 port, int mask,
			    struct ib_port_modify *modify)
{
	return 0;
}

static int mock_query_gid(struct ib_device *ib, u32 port, int index,
			  union ib_gid *gid)
{
	if (index >= MOCK_GIDS)
		return -EINVAL;
	*gid = to_mock(dev, ib)->config.gids[index];
	return 0;
}

static int mock_query_pkey(struct ib_device *ib, u32 port, u16 index, u16 *pkey)
{
	if (index >= MOCK_PKEYS)
		return -EINVAL;
	*pkey = to_mock(dev, ib)->config.pkeys[index];
	return 0;
}

static int mock_alloc_or_free_pd(struct ib_pd *pd, struct ib_udata *udata)
{
	return 0;
}

static struct ib_mr *mock_get_dma_mr(struct ib_pd *pd, int access)
{
	struct ib_mr *mr = kzalloc_obj(*mr);

	if (!mr)
		return ERR_PTR(-ENOMEM);
	mr->rkey = 1;
	return mr;
}

static struct ib_mr *mock_reg_user_mr(struct ib_pd *pd, u64 start, u64 length,
				      u64 iova, int access, struct ib_dmah *dmah,
				      struct ib_udata *udata)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static int mock_dereg_mr(struct ib_mr *mr, struct ib_udata *udata)
{
	kfree(mr);
	return 0;
}

static int mock_create_ah(struct ib_ah *ah, struct rdma_ah_init_attr *init,
			  struct ib_udata *udata)
{
	/* The core holds sgid_attr for as long as the handle lives. */
	to_mock(ah, ah)->attr = *init->ah_attr;
	return 0;
}

static int mock_query_ah(struct ib_ah *ah, struct rdma_ah_attr *attr)
{
	*attr = to_mock(ah, ah)->attr;
	attr->grh.sgid_attr = NULL;
	return 0;
}

static int mock_destroy_ah(struct ib_ah *ah, u32 flags)
{
	return 0;
}

/* Frees the requests of @qp that are on @list. */
static void mock_discard(struct list_head *list, struct ib_qp *qp)
{
	struct mock_wr *wr, *next;

	list_for_each_entry_safe(wr, next, list, entry) {
		if (wr->wc.qp == qp) {
			list_del(&wr->entry);
			kfree(wr);
		}
	}
}

static void mock_complete(struct ib_cq *ibcq, struct mock_wr *wr)
{
	struct mock_cq *cq = to_mock(cq, ibcq);

	list_move_tail(&wr->entry, &cq->done);
	if (cq->armed) {
		cq->armed = false;
		ibcq->comp_handler(ibcq, ibcq->cq_context);
	}
}

static int mock_create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
			  struct uverbs_attr_bundle *attrs)
{
	cq->cqe = attr->cqe;
	INIT_LIST_HEAD(&to_mock(cq, cq)->done);
	return 0;
}

static int mock_destroy_cq(struct ib_cq *cq, struct ib_udata *udata)
{
	return 0;
}

static int mock_poll_cq(struct ib_cq *cq, int max, struct ib_wc *wc)
{
	struct list_head *done = &to_mock(cq, cq)->done;
	int count;

	guard(spinlock_irqsave)(&to_mock(dev, cq->device)->lock);
	for (count = 0; count < max && !list_empty(done); count++) {
		struct mock_wr *wr = list_first_entry(done, struct mock_wr, entry);

		wc[count] = wr->wc;
		list_del(&wr->entry);
		kfree(wr);
	}
	return count;
}

static int mock_req_notify_cq(struct ib_cq *ibcq, enum ib_cq_notify_flags flags)
{
	struct mock_cq *cq = to_mock(cq, ibcq);

	guard(spinlock_irqsave)(&to_mock(dev, ibcq->device)->lock);
	cq->armed = true;
	return (flags & IB_CQ_REPORT_MISSED_EVENTS) && !list_empty(&cq->done);
}

static int mock_create_qp(struct ib_qp *ibqp, struct ib_qp_init_attr *init,
			  struct ib_udata *udata)
{
	struct mock_dev *dev = to_mock(dev, ibqp->device);
	struct mock_qp *qp = to_mock(qp, ibqp);

	INIT_LIST_HEAD(&qp->receives);
	INIT_LIST_HEAD(&qp->held);
	guard(spinlock_irqsave)(&dev->lock);
	if (init->qp_type == IB_QPT_GSI) {
		ibqp->qp_num = 1;
		dev->gsi = qp;
	} else {
		ibqp->qp_num = 1 + atomic_inc_return(&dev->last_qpn);
	}
	return 0;
}

static int mock_destroy_qp(struct ib_qp *ibqp, struct ib_udata *udata)
{
	struct mock_dev *dev = to_mock(dev, ibqp->device);
	struct mock_qp *qp = to_mock(qp, ibqp);

	guard(spinlock_irqsave)(&dev->lock);
	if (dev->gsi == qp)
		dev->gsi = NULL;
	mock_discard(&qp->receives, ibqp);
	mock_discard(&qp->held, ibqp);
	mock_discard(&to_mock(cq, ibqp->send_cq)->done, ibqp);
	mock_discard(&to_mock(cq, ibqp->recv_cq)->done, ibqp);
	return 0;
}

static void mock_flush_receives(struct mock_qp *qp)
{
	struct mock_wr *wr, *next;

	list_for_each_entry_safe(wr, next, &qp->receives, entry) {
		wr->wc.status = IB_WC_WR_FLUSH_ERR;
		mock_complete(qp->ib.recv_cq, wr);
	}
}

static int mock_modify_qp(struct ib_qp *ibqp, struct ib_qp_attr *attr, int mask,
			  struct ib_udata *udata)
{
	struct mock_qp *qp = to_mock(qp, ibqp);

	if (!(mask & IB_QP_STATE))
		return 0;

	guard(spinlock_irqsave)(&to_mock(dev, ibqp->device)->lock);
	if (!ib_modify_qp_is_ok(qp->state, attr->qp_state, ibqp->qp_type, mask))
		return -EINVAL;

	qp->state = attr->qp_state;
	if (qp->state == IB_QPS_RESET)
		mock_discard(&qp->receives, ibqp);
	else if (qp->state == IB_QPS_ERR)
		mock_flush_receives(qp);
	return 0;
}

static struct mock_wr *mock_new_wr(struct ib_qp *qp, u64 id,
				   enum ib_wc_opcode opcode)
{
	struct mock_wr *wr = kzalloc_obj(*wr, GFP_ATOMIC);

	if (wr) {
		INIT_LIST_HEAD(&wr->entry);
		wr->wc.wr_id = id;
		wr->wc.opcode = opcode;
		wr->wc.qp = qp;
		wr->wc.port_num = 1;
	}
	return wr;
}

static int mock_post_recv(struct ib_qp *ibqp, const struct ib_recv_wr *request,
			  const struct ib_recv_wr **bad)
{
	struct mock_qp *qp = to_mock(qp, ibqp);

	guard(spinlock_irqsave)(&to_mock(dev, ibqp->device)->lock);
	for (; request; request = request->next) {
		struct mock_wr *wr = mock_new_wr(ibqp, request->wr_id, IB_WC_RECV);

		if (!wr) {
			*bad = request;
			return -ENOMEM;
		}
		if (request->num_sge)
			wr->buffer = request->sg_list[0];
		list_add_tail(&wr->entry, &qp->receives);
		if (qp->state == IB_QPS_ERR)
			mock_flush_receives(qp);
	}
	return 0;
}

/* Like a congested link, this loses MADs if the reader falls behind. */
static void mock_send_mad(struct mock_dev *dev, const struct ib_ud_wr *request)
{
	const struct rdma_ah_attr *to = &to_mock(ah, request->ah)->attr;
	struct mock_packet packet = {
		.peer_lid = rdma_ah_get_dlid(to),
		.pkey_index = request->pkey_index,
		.sl = to->sl,
		.has_grh = !!(to->ah_flags & IB_AH_GRH),
	};
	size_t used = 0;

	if (packet.has_grh) {
		packet.sgid = to->grh.sgid_attr->gid;
		packet.dgid = to->grh.dgid;
	}
	for (int i = 0; i < request->wr.num_sge; i++) {
		const struct ib_sge *sge = &request->wr.sg_list[i];
		size_t length = min(sge->length, sizeof(packet.mad) - used);

		memcpy((u8 *)&packet.mad + used, ib_virt_dma_to_ptr(sge->addr),
		       length);
		used += length;
	}
	kfifo_in(&dev->sent, &packet, 1);
	wake_up(&dev->wait);
}

static int mock_post_send(struct ib_qp *ibqp, const struct ib_send_wr *request,
			  const struct ib_send_wr **bad)
{
	struct mock_dev *dev = to_mock(dev, ibqp->device);
	struct mock_qp *qp = to_mock(qp, ibqp);

	guard(spinlock_irqsave)(&dev->lock);
	for (; request; request = request->next) {
		struct mock_wr *wr = NULL;

		if (!refuse_sends)
			wr = mock_new_wr(ibqp, request->wr_id, IB_WC_SEND);
		if (!wr) {
			*bad = request;
			return -ENOMEM;
		}
		if (qp->state == IB_QPS_ERR)
			wr->wc.status = IB_WC_WR_FLUSH_ERR;
		else if (qp == dev->gsi)
			mock_send_mad(dev, ud_wr(request));
		if (hold_completions && qp == dev->gsi)
			list_add_tail(&wr->entry, &qp->held);
		else
			mock_complete(ibqp->send_cq, wr);
	}
	return 0;
}

static int mock_receive_mad(struct mock_dev *dev, const struct mock_packet *packet)
{
	struct ib_grh *grh;
	struct mock_wr *wr;

	guard(spinlock_irqsave)(&dev->lock);
	if (!dev->gsi || list_empty(&dev->gsi->receives))
		return -ENOBUFS;

	while (!hold_completions && !list_empty(&dev->gsi->held))
		mock_complete(dev->gsi->ib.send_cq,
			      list_first_entry(&dev->gsi->held, struct mock_wr, entry));

	/* The MAD layer's buffers have room for a GRH and a MAD. */
	wr = list_first_entry(&dev->gsi->receives, struct mock_wr, entry);
	grh = ib_virt_dma_to_ptr(wr->buffer.addr);
	memcpy(grh + 1, &packet->mad, sizeof(packet->mad));

	/* With no GRH the GIDs stand for what a real port leaves there: junk. */
	*grh = (struct ib_grh) {
		.version_tclass_flow = cpu_to_be32(6 << 28),
		.next_hdr = 0x1b,
		.hop_limit = 1,
		.sgid = packet->sgid,
		.dgid = packet->dgid,
	};
	wr->wc.wc_flags = packet->has_grh ? IB_WC_GRH : 0;
	if (dev->config.kind == MOCK_ROCE_V2)
		grh->next_hdr = IPPROTO_UDP;	/* which makes it an IPv6 header */
	wr->wc.byte_len = sizeof(*grh) + sizeof(packet->mad);
	wr->wc.src_qp = 1;
	wr->wc.slid = packet->peer_lid;
	wr->wc.pkey_index = packet->pkey_index;
	wr->wc.sl = packet->sl;
	mock_complete(dev->gsi->ib.recv_cq, wr);
	return 0;
}

static const struct ib_device_ops mock_ops = {
	.owner = THIS_MODULE,

	.alloc_pd = mock_alloc_or_free_pd,
	.create_ah = mock_create_ah,
	.create_cq = mock_create_cq,
	.create_qp = mock_create_qp,
	.dealloc_pd = mock_alloc_or_free_pd,
	.dereg_mr = mock_dereg_mr,
	.destroy_ah = mock_destroy_ah,
	.destroy_cq = mock_destroy_cq,
	.destroy_qp = mock_destroy_qp,
	.get_dma_mr = mock_get_dma_mr,
	.get_link_layer = mock_get_link_layer,
	.get_port_immutable = mock_get_port_immutable,
	.modify_port = mock_modify_port,
	.modify_qp = mock_modify_qp,
	.poll_cq = mock_poll_cq,
	.post_recv = mock_post_recv,
	.post_send = mock_post_send,
	.query_ah = mock_query_ah,
	.query_device = mock_query_device,
	.query_gid = mock_query_gid,
	.query_pkey = mock_query_pkey,
	.query_port = mock_query_port,
	.reg_user_mr = mock_reg_user_mr,
	.req_notify_cq = mock_req_notify_cq,

	INIT_RDMA_OBJ_SIZE(ib_ah, mock_ah, ib),
	INIT_RDMA_OBJ_SIZE(ib_cq, mock_cq, ib),
	INIT_RDMA_OBJ_SIZE(ib_qp, mock_qp, ib),
	.size_ib_pd = sizeof(struct ib_pd),
};

static struct miscdevice mock_misc;

static int mock_register(struct mock_dev *dev)
{
	struct net_device *netdev;
	int ret;

	dev->ib.node_type = RDMA_NODE_IB_CA;
	dev->ib.node_guid = dev->config.gids[0].global.interface_id;
	dev->ib.phys_port_cnt = 1;
	dev->ib.num_comp_vectors = 1;
	dev->ib.dev.parent = mock_misc.this_device;
	ib_set_device_ops(&dev->ib, &mock_ops);

	if (mock_is_roce(&dev->config)) {
		netdev = dev_get_by_index(current->nsproxy->net_ns,
					  dev->config.ifindex);
		if (!netdev)
			return -ENODEV;
		ret = ib_device_set_netdev(&dev->ib, netdev, 1);
		dev_put(netdev);
		if (ret)
			return ret;
	}
	return ib_register_device(&dev->ib, "mock%d", NULL);
}

static void mock_free(struct mock_dev *dev)
{
	kfifo_free(&dev->sent);
	ib_dealloc_device(&dev->ib);
}

static int mock_add(struct file *file, const char __user *from, size_t size)
{
	struct mock_config config;
	struct mock_dev *dev;
	int ret;

	if (size != sizeof(config))
		return -EINVAL;
	if (copy_from_user(&config, from, size))
		return -EFAULT;
	if (config.kind > MOCK_ROCE_V2)
		return -EINVAL;

	dev = ib_alloc_device(mock_dev, ib);
	if (!dev)
		return -ENOMEM;
	dev->config = config;
	spin_lock_init(&dev->lock);
	init_waitqueue_head(&dev->wait);

	ret = kfifo_alloc(&dev->sent, MOCK_SENT_MADS, GFP_KERNEL) ?:
	      mock_register(dev);
	if (ret)
		mock_free(dev);
	else
		file->private_data = dev;
	return ret;
}

static int mock_open(struct inode *inode, struct file *file)
{
	file->private_data = NULL;
	return 0;
}

static ssize_t mock_write(struct file *file, const char __user *from,
			  size_t size, loff_t *offset)
{
	struct mock_packet packet;

	if (!file->private_data)
		return mock_add(file, from, size) ?: size;

	if (size != sizeof(packet))
		return -EINVAL;
	if (copy_from_user(&packet, from, size))
		return -EFAULT;
	return mock_receive_mad(file->private_data, &packet) ?: size;
}

static ssize_t mock_read(struct file *file, char __user *to, size_t size,
			 loff_t *offset)
{
	struct mock_dev *dev = file->private_data;
	struct mock_packet packet;

	if (!dev || size != sizeof(packet))
		return -EINVAL;
	if (!kfifo_out_spinlocked(&dev->sent, &packet, 1, &dev->lock))
		return -EAGAIN;
	return copy_to_user(to, &packet, size) ? -EFAULT : size;
}

static __poll_t mock_poll(struct file *file, poll_table *table)
{
	struct mock_dev *dev = file->private_data;

	if (!dev)
		return EPOLLERR;
	poll_wait(file, &dev->wait, table);
	return kfifo_is_empty(&dev->sent) ? 0 : EPOLLIN;
}

static int mock_release(struct inode *inode, struct file *file)
{
	struct mock_dev *dev = file->private_data;

	if (dev) {
		ib_unregister_device(&dev->ib);
		mock_free(dev);
	}
	return 0;
}

static const struct file_operations mock_fops = {
	.owner = THIS_MODULE,
	.open = mock_open,
	.write = mock_write,
	.read = mock_read,
	.poll = mock_poll,
	.release = mock_release,
};

static struct miscdevice mock_misc = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "mock_ib",
	.fops = &mock_fops,
};
module_misc_device(mock_misc);

MODULE_DESCRIPTION("An RDMA port whose fabric is a test program");
MODULE_LICENSE("GPL");
